import asyncio
import json
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

import dejarun
from dejarun.trace import storage
from dejarun.trace.events import End, Header
from tests.support.model import says
from tests.support.runs import lines
from tests.workflow.desk import NEW_PROMPT, PLEASE_REFUND, days_ago, shop_model

KEY = "sk-proj-" + "a1B2c3D4" * 5


def listed(desk, *options):
    return [each["id"] for each in desk.run("traces", "list", "--json", *options).json()["traces"]]


def test_list_narrows_by_status_agent_tag_and_age(desk):
    @dejarun.agent
    def triage(ticket):
        dejarun.tag(ticket=ticket)
        if ticket == 8:
            dejarun.fail("no owner")
        return dejarun.current_run().id

    with days_ago(3):
        old = desk.in_production()
    with days_ago(0.0001):  # runs of one millisecond have no order
        seven = triage(7)
    eight = triage(8)
    assert listed(desk) == [eight, seven, old]
    assert listed(desk, "--status", "failed") == [eight]
    assert listed(desk, "--agent", "answer") == [old]
    assert listed(desk, "--tag", "ticket=7") == [seven]
    assert listed(desk, "--tag", "ticket") == [eight, seven]
    assert listed(desk, "--tag", "ticket=7", "--tag", "other") == []
    assert listed(desk, "--since", "2d") == [eight, seven]
    assert listed(desk, "--older-than", "2d") == [old]
    ran = desk.run("traces", "list", "--limit", "1")
    assert re.fullmatch(
        rf"{eight} .* triage +failed +0 .* ticket=8 +no owner +8", ran.out.splitlines()[1]
    )
    assert "The newest 1 of 3" in ran.err


def test_search_finds_an_id_a_tag_and_a_value_in_a_tool_call(desk):
    @dejarun.tool(effect="read")
    def look_up(ticket):
        return {"padding": "x " * 20_000, "depot": f"Großbeeren-{ticket}"}

    @dejarun.agent
    def triage(question, ticket):
        dejarun.tag(queue=f"north{ticket}")
        look_up(ticket * 1111)
        return "Done."

    triage("Where is it?", 7), triage("And mine?", 8)
    rows = desk.run("traces", "list", "--json").json()["traces"]
    (seven,) = (row["id"] for row in rows if "Where is it?" in row["input"])
    for words in (seven[:8], "north7", "queue=north7", "7777", "GROSSBEEREN-7777 where"):
        assert listed(desk, "--search", words) == [seven], words
    for words in ("7777 mine", "effect", "padding"):  # the names of fields are no values
        assert listed(desk, "--search", words) == [], words
    assert "redacted" in desk.run("traces", "list", "--search", "mia@example.com").err


def test_pages_of_a_listing_fit_together_and_read_few_files(tmp_path, monkeypatch):
    folder, start = storage.open(tmp_path), datetime(2026, 3, 1, tzinfo=UTC)
    for n in range(200):
        began = start + timedelta(seconds=n / 3)
        events = Header(2, f"{n * 37 % 200:04}", "a", began), End("ok", 0)
        filed = start + timedelta(days=1) if n % 40 == 0 else None  # as an imported run may be
        folder.save("".join(f"{msgspec.json.encode(each).decode()}\n" for each in events), filed)
    pages = [folder.page(None, None, 30)]
    while pages[-1].more:
        pages.append(folder.page(None, pages[-1].traces[-1].id, 30))
    assert [row.id for page in pages for row in page.traces] == [
        f"{n * 37 % 200:04}" for n in reversed(range(200))
    ]
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda *given: opened.append(1) or real(*given))
    assert folder.page(None, None, 30, inputs=True).total == 200 and len(opened) < 45
    assert folder.agents() == ["a"]


def test_list_passes_over_a_corrupt_file_and_says_so(desk, traces):
    run_id = desk.in_production()
    (traces / "notes.jsonl").write_text("{}\n")
    ran = desk.run("traces", "list")
    assert (ran.status, run_id in ran.out) == (0, True)
    assert "notes.jsonl:1: this is not a trace" in ran.err


def test_traces_can_be_read_without_a_configuration_or_despite_a_broken_job(desk):
    run_id = desk.in_production()
    desk.write("suites/a.yaml", "kind: replay\nagnet: shop:answer\n")
    ran = desk.run("traces", "show", run_id)
    assert (ran.status, "agnet" in ran.err) == (0, True)
    desk.config.unlink()
    assert listed(desk) == [run_id]


def test_show_numbers_turns_and_calls(desk):
    run_id = desk.in_production(PLEASE_REFUND)
    shown = re.sub(r"  \(.*\)", "", desk.run("traces", "show", run_id[:5]).out)
    assert shown.splitlines()[3:] == [
        "input  answer",
        '    > question="Refund C-7"',
        "turn 1",
        "  call 1  model  m-1",
        "      > Refund C-7",
        '      < asks for search_orders(customer_id="C-7")',
        "  call 2  read  search_orders",
        '      > customer_id="C-7"',
        '      < ["order-of-C-7"]',
        "turn 2",
        "  call 3  model  m-1",
        '      < asks for refund(order_id="order-of-C-7")',
        "  call 4  write  refund",
        '      > order_id="order-of-C-7"',
        "      < refunded",
        "turn 3",
        "  call 5  model  m-1",
        "      < Done for C-7.",
        "outcome  returned",
        "    < Done for C-7.",
    ]
    assert "Be brief." in desk.run("traces", "show", run_id, "--call", "1").out


def test_a_killed_run_shows_the_write_that_was_under_way(desk):
    path = desk.trace(desk.in_production(PLEASE_REFUND))
    text = path.read_text()
    path.write_text(text[: text.index('{"type":"call","n":4') + 20])
    ran = desk.run("traces", "show", path)
    assert "  incomplete  " in ran.out
    assert re.search(r"call 4  write  refund\n(.*\n)? +< never finished", ran.out)


def test_no_control_character_of_a_trace_reaches_the_terminal(desk):
    nasty = "a\x1b[2J\x07\x9b\u202e\r\ncall 9  write  forged"

    @dejarun.tool(effect="read", name=nasty)
    def look(given):
        raise ValueError(nasty)

    @dejarun.agent(name=nasty)
    def agent(given):
        dejarun.tag(**{nasty: nasty})
        look({nasty: nasty})

    other = desk.in_production()
    with pytest.raises(ValueError):
        agent(nasty)
    run_id = listed(desk)[0]
    desk.run("traces", "mark", run_id, "--reason", nasty)
    shows = (["show", run_id], ["show", run_id, "--full"])
    for arguments in (["list"], ["list", "--json"], *shows, ["diff", other, run_id]):
        text = desk.run("traces", *arguments).text
        assert "forged" in text
        assert text.replace("\n", "").isprintable()
        assert "\ncall 9" not in text


def test_diff_shows_what_changed_and_what_is_new(desk):
    before = desk.in_production()
    desk.edit(*NEW_PROMPT)
    ran = desk.run("traces", "diff", before, desk.in_production(PLEASE_REFUND), "--exit-code")
    assert ran.status == 1
    assert "the system prompt\n      - Be brief.\n      + Be kind.\n" in ran.out
    assert '\n      + asks for refund(order_id="order-of-C-7")\n' in ran.out
    assert "\n+ turn 2, call 4  write  refund\n" in ran.out
    assert "\n  turn 1, call 2  read  search_orders\n" in ran.out


def test_runs_that_differ_only_in_the_models_call_ids_are_the_same(desk):
    ran = desk.run("traces", "diff", desk.in_production(), desk.in_production(), "--exit-code")
    assert (ran.status, ran.out.splitlines()[-1]) == (0, "The runs are the same.")


def test_the_order_of_calls_is_a_difference_only_where_a_write_moved(desk):
    @dejarun.tool(effect="read")
    def read(what): ...

    @dejarun.tool(effect="write")
    def write(what): ...

    @dejarun.tool(effect="model")
    def ask(): ...

    def run(*steps, threads=False):
        with dejarun.record(path := desk.root / f"{uuid.uuid4()}.jsonl"), ExitStack() as pools:
            ask()
            for tool, what in steps:
                if threads:
                    pools.enter_context(ThreadPoolExecutor()).submit(tool, what).result()
                else:
                    tool(what)
        return path

    def differ(one, other, **how):
        runs = run(one, other, **how), run(other, one, **how)
        return desk.run("traces", "diff", *runs, "--exit-code").status == 1

    assert not differ((read, 1), (read, 2))
    assert not differ((write, 1), (write, 2), threads=True)
    assert differ((write, 1), (write, 2))
    assert differ((read, 1), (write, 2))


def test_show_keeps_a_call_under_the_tool_that_made_it(desk, path):
    @dejarun.tool(effect="read")
    async def inner(what): ...

    @dejarun.tool(effect="read")
    async def outer(what):
        await asyncio.sleep(0)
        await inner(what)

    async def both():
        await asyncio.gather(outer("a"), outer("b"))

    with dejarun.record(path):
        asyncio.run(both())
    shown = re.findall(r"^( +call \d)", desk.run("traces", "show", path).out, re.M)
    assert shown == ["  call 1", "    call 3", "  call 2", "    call 4"]


def test_diff_puts_a_trial_beside_its_original(desk):
    original = desk.in_production(PLEASE_REFUND)
    case = {"trace": str(desk.trace(original)), "expect": [{"calls": "refund"}]}
    suite = {"kind": "eval", "agent": "shop:answer", "repeat": 1, "cases": [case]}
    desk.write("suites/nightly.yaml", suite)
    desk.reply = lambda body: shop_model(body) if len(body["messages"]) == 2 else says("No.")
    assert desk.statuses("nightly") == ["fail"]
    (trial,) = desk.root.glob(".dejarun/trials/*.jsonl")
    ran = desk.run("traces", "diff", lines(trial)[0]["id"][:8])
    assert ran.out.startswith(f"--- {original}")
    assert "\n- turn 2, call 4  write  refund\n" in ran.out
    assert "Name a second trace" in desk.run("traces", "diff", original).err


def test_a_mark_fails_the_run_at_its_call_and_is_redacted(desk):
    run_id = desk.in_production("Refund for mia@shop.com C-7")
    reason = f"not for bob@shop.com, {KEY}"
    assert desk.run("traces", "mark", run_id[:6], "--call", "4", "--reason", reason).status == 0
    assert listed(desk, "--status", "failed") == [run_id]
    shown = desk.run("traces", "show", run_id).out
    assert "< refunded\n      marked: not for user2@redacted.example" in shown
    assert KEY not in desk.trace(run_id).read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("show nope", 'no trace has an id that starts with "nope"'),
        ("show gone.jsonl", "there is no such trace"),
        ("show config.yaml", "the trace is empty"),
        ("show shop.py", "this is not a trace"),
        ("show {id} --call 9", "there is no call 9"),
        ("mark {id} --call 9", "there is no call 9"),
        ("mark {id}", "Say what went wrong"),
        ("mark shop.py --reason x", "this is not a trace"),
        ("list --since yesterday", "--since: "),
        ("list --since 9999999d", "--since: "),
        ("prune --older-than 0s", "--older-than: "),
        ("scan gone.jsonl", "there is no such trace"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(desk, arguments, complaint):
    path = desk.trace(run_id := desk.in_production())
    before = path.read_bytes()
    ran = desk.run("traces", *arguments.format(id=run_id).split())
    assert (ran.status, complaint in ran.err) == (2, True), ran.text
    assert path.read_bytes() == before


def test_a_prefix_of_two_ids_is_refused_wherever_they_are(desk, traces):
    (in_suite,) = desk.suite("Orders of C-7")
    run_id = lines(in_suite)[0]["id"]
    assert "suites/support/0.jsonl" in desk.run("traces", "show", run_id[:4]).out
    traces.mkdir()
    (traces / "other.jsonl").write_text(in_suite.read_text().replace(run_id, run_id[:4] + "z"))
    ran = desk.run("traces", "show", run_id[:4])
    assert (ran.status, "fits several traces" in ran.err) == (2, True)


def test_scan_passes_what_redaction_covered(desk):
    assert desk.run("traces", "scan").status == 3
    desk.in_production(f"I am mia@shop.com, card 4111 1111 1111 1111, key {KEY} C-7")
    ran = desk.run("traces", "scan")
    assert (ran.status, ran.out[:27]) == (0, "Nothing flagged in 1 trace.")


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("mia@shop.com", "e-mail address"),
        ("4111 1111 1111 1111", "card number"),
        (KEY, "secret"),
        ("+44 20 7946 0958", "phone number"),
        ("GB82 WEST 1234 5698 7654 32", "IBAN"),
        ("in-the-environment", "secret"),
    ],
)
def test_scan_flags_a_value_without_printing_it(desk, value, kind):
    path = desk.trace(desk.in_production("Orders of HERE for C-7"))
    path.write_text(path.read_text().replace("HERE", value))
    ran = desk.run("traces", "scan", "--json", env={"SHOP_TOKEN": "in-the-environment"})
    assert ran.status == 1
    assert [(flag["line"], flag["kind"]) for flag in ran.json()["flags"]] == [(2, kind)]
    assert value[:6] not in ran.json()["flags"][0]["hint"]
    assert value not in ran.text


def test_scan_covers_suites_and_honours_the_allow_list(desk):
    dejarun.configure(redact={"personal": False})
    desk.suite("Call +44 20 7946 0958 about C-7")
    ran = desk.run("traces", "scan")
    assert (ran.status, ran.out[:39]) == (1, "suites/support/0.jsonl:2: phone number:")
    desk.write("config.yaml", {"redact": {"allow": ["+44 20 7946 0958"]}})
    assert desk.run("traces", "scan", "suites").status == 0


def test_prune_removes_only_old_traces_that_no_job_names(desk, traces):
    dejarun.configure(retention="365d")
    with days_ago(10):
        old, named = desk.in_production(), desk.in_production()
    new = desk.in_production()
    (traces / "notes.jsonl").write_text(json.dumps({"mine": True}))
    os.utime(traces / "notes.jsonl", (0, 0))
    desk.suite(cases=[{"trace": str(desk.trace(named))}])
    assert desk.run("traces", "prune").out.startswith("Removed 0 traces older than 30d")
    desk.write("config.yaml", "traces: {retention: 7d}")
    assert old in desk.run("traces", "prune", "--dry-run").out
    assert len(listed(desk)) == 3
    assert desk.run("traces", "prune").out.startswith("Removed 1 trace older than 7d")
    assert listed(desk) == [new, named]
    assert (traces / "notes.jsonl").exists()


def test_prune_on_a_host_without_a_configuration_keeps_what_the_deployment_wants(desk):
    dejarun.configure(retention="365d")
    with days_ago(100):
        _, named = desk.in_production(), desk.in_production()
    with days_ago(40):
        younger = desk.in_production()
    desk.suite(cases=[{"trace": str(desk.trace(named))}])
    desk.write("config.yaml", "traces: {retention: 90d}")
    assert desk.run("run").status == 0
    desk.config.unlink()
    assert desk.run("traces", "prune").status == 0
    assert listed(desk) == [younger, named]


def test_prune_removes_nothing_while_a_jobs_traces_are_unknown(desk):
    with days_ago(10):
        run_id = desk.in_production()
    desk.suite(cases=[{"trace": "${NOT_SET}/a.jsonl"}])
    assert desk.run("traces", "prune", "--older-than", "1d").status == 2
    assert desk.trace(run_id).exists()


RULES = "redact: {patterns: ['ACME-[0-9]+']}\n"


@pytest.mark.parametrize(
    "config",
    [
        f"{RULES}traces:\n\tdir: traces",
        f"redact: {{}}\n{RULES}",
        RULES.replace("patterns", "pattern"),
        "redact: {patterns: ['${NOT_SET}']}",
    ],
)
def test_nothing_rests_on_redaction_rules_that_did_not_load(desk, config):
    path = desk.trace(run_id := desk.in_production("Orders of ACME-12345"))
    before = path.read_bytes()
    desk.write("config.yaml", config)
    mark = ("traces", "mark", run_id, "--reason", "leaked ACME-12345")
    for command in (("traces", "scan"), mark, ("replay", run_id, "--agent", "shop:answer")):
        ran = desk.run(*command)
        assert (ran.status, ran.out, ran.err[:12]) == (2, "", "config.yaml:")
    assert path.read_bytes() == before
    assert desk.run("traces", "show", run_id).status == 0


def test_a_broken_suite_is_neither_scanned_nor_replayed_but_stops_no_mark(desk):
    (path,) = desk.suite("Orders of C-7", evn={"MODE": "test"}, env={"A": "${SHOP_PHRASE}"})
    for command in (("traces", "scan"), ("replay", path)):
        ran = desk.run(*command)
        assert (ran.status, ran.out, '"evn"' in ran.err) == (2, "", True)
    secret = {"SHOP_PHRASE": "open-sesame"}
    assert desk.run("traces", "mark", path, "--reason", "said open-sesame", env=secret).status == 0
    assert "sesame" not in path.read_text()


@pytest.mark.parametrize(("old", "new"), [('"format":3', '"format":99'), ("{", "?")])
def test_scan_refuses_what_it_cannot_read_and_reports_the_rest(desk, old, new):
    dejarun.configure(redact={"personal": False})
    damaged, _ = desk.suite("Orders of C-7", "Call +44 20 7946 0958 about C-7")
    damaged.write_text(damaged.read_text().replace(old, new))
    ran = desk.run("traces", "scan", damaged)
    assert (ran.status, ran.out, ran.err[:25]) == (2, "", "suites/support/0.jsonl:1:")
    for given in ((), ("nope", "suites")):
        ran = desk.run("traces", "scan", *given)
        assert (ran.status, "0.jsonl:1:" in ran.err, "phone number" in ran.out) == (2, True, True)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n{text}".encode(),
        lambda text: text.replace("\n", "\r").encode(),
    ],
    ids=["BOM", "UTF-16", "blank line", "CR"],
)
def test_a_trace_is_found_scanned_and_pruned_however_it_was_saved(desk, saved):
    dejarun.configure(redact={"allow": ["mia@shop.com"]})
    with days_ago(10):
        path = desk.trace(run_id := desk.in_production("Orders of mia@shop.com"))
    path.write_bytes(saved(path.read_text()))
    assert desk.run("traces", "show", run_id).status == 0
    assert desk.run("traces", "scan").status == 0
    assert desk.run("traces", "prune", "--older-than", "7d").status == 0
    assert not path.exists()


@pytest.mark.parametrize("retention", ["6M", "1y 6 M", "6mo", "6 Months"])
def test_months_are_not_taken_for_minutes(desk, retention):
    with days_ago(1):
        path = desk.trace(desk.in_production())
    desk.write("config.yaml", {"traces": {"retention": retention}})
    ran = desk.run("traces", "prune")
    assert (ran.status, "Give days" in ran.err, path.exists()) == (2, True, True)
