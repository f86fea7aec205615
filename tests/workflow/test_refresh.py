import pytest

from tests.support.http import Response
from tests.support.model import calls, says
from tests.support.runs import lines
from tests.workflow.desk import NEW_PROMPT, PLEASE_REFUND, days_ago

OFFLINE = ("refresh", "support", "--keep-answers", "--accept")
LIVE = ("refresh", "support", "--accept")


def contents(paths):
    return [path.read_bytes() for path in paths]


def first_asks(call):
    return lambda body: calls(call) if len(body["messages"]) == 2 else says("Done.")


def test_one_command_brings_200_cases_back_after_a_prompt_edit(desk):
    with days_ago(3):
        desk.suite(*(f"Refund for c{n}@shop.com C-{n}" for n in range(200)))
    desk.edit(*NEW_PROMPT)
    assert desk.statuses() == ["fail"] * 200
    ran = desk.run(*OFFLINE)
    assert ran.status == 0
    assert ran.out.splitlines()[:7] == [
        "support  200 changed  (recorded answers)",
        "",
        "  the system prompt, in 200 cases",
        "    support/0.jsonl, support/1.jsonl, support/10.jsonl and 197 more alike",
        "      - Be brief.",
        "      + Be kind.",
        "",
    ]
    assert desk.statuses() == ["pass"] * 200
    assert desk.ran() == desk.model.requests == []


def test_what_is_accepted_is_what_was_shown(desk):
    paths = desk.suite(PLEASE_REFUND, "Orders of C-8")
    before = contents(paths)
    desk.edit(*NEW_PROMPT)
    desk.reply = lambda body: says("Reviewed.")
    ran = desk.run("refresh", "support", "0")
    assert "no longer made: refund, in 1 case" in ran.out
    assert "dejarun refresh support 0 --accept" in ran.out
    assert contents(paths) == before
    desk.reply = lambda body: says("Never seen.")
    assert desk.run("refresh", "support", "0", "--accept").status == 0
    assert lines(paths[0], "end")[0]["result"] == "Reviewed."
    assert desk.statuses() == ["pass", "fail"]


def test_a_live_model_that_does_the_same_changes_no_file(desk):
    paths = desk.suite(PLEASE_REFUND)
    before = contents(paths)
    ran = desk.run(*LIVE)
    assert (ran.status, "1 unchanged" in ran.out, contents(paths)) == (0, True, before)
    assert (len(desk.model.requests), desk.ran()) == (3, [])


def test_a_prompt_edit_does_not_hide_another_change_to_the_request(desk):
    desk.suite("Orders of C-7")
    desk.edit(*NEW_PROMPT)
    desk.edit("str(result)", '"(left out)"')
    ran = desk.run(*OFFLINE)
    assert "the system prompt, in 1 case" in ran.out
    assert "(left out)" in ran.out


def test_a_new_write_gets_its_stub_and_never_runs(desk):
    (path,) = desk.suite("Orders of C-7")
    desk.reply = first_asks(("refund", {"order_id": "A-9"}))
    ran = desk.run(*LIVE)
    assert '+ order_id="A-9" -> stubbed (its stub)' in ran.out
    desk.edit(', stub="stubbed"', "")
    desk.reply = first_asks(("refund", {"order_id": "A-10"}))
    before = path.read_bytes()
    ran = desk.run(*LIVE, "--live-reads")
    assert (ran.status, "Give the tool stub=" in ran.out) == (1, True)
    assert (path.read_bytes(), desk.ran()) == (before, [])


def test_a_suite_that_forbids_writes_takes_no_trace_with_one(desk):
    paths = desk.suite("Orders of C-7", dry_run=False)
    before = contents(paths)
    desk.reply = first_asks(("refund", {"order_id": "A-9"}))
    ran = desk.run(*LIVE)
    assert (ran.status, "write_blocked" in ran.out) == (1, True)
    assert (contents(paths), desk.ran()) == (before, [])


def test_a_read_that_the_trace_lacks_runs_only_when_asked(desk):
    desk.suite("Orders of C-7")
    desk.reply = first_asks(("search_orders", {"customer_id": "C-9"}))
    ran = desk.run(*LIVE)
    assert (ran.status, "--live-reads" in ran.out, desk.ran()) == (1, True, [])
    assert (desk.run(*LIVE, "--live-reads").status, desk.ran()) == (0, ["read"])


def test_a_crash_is_not_accepted_as_the_new_behaviour(desk):
    paths = desk.suite("Orders of C-7")
    before = contents(paths)
    desk.edit('return message["content"]', 'return message["text"]')
    ran = desk.run(*OFFLINE)
    assert (ran.status, "now fails: KeyError" in ran.out, contents(paths)) == (1, True, before)
    assert "not refreshed (new_failure)" in ran.out


def test_a_turn_that_the_trace_lacks_needs_a_live_model(desk):
    paths = desk.suite("Orders of C-7")
    before = contents(paths)
    desk.edit('return message["content"]', "continue")
    ran = desk.run(*OFFLINE)
    assert (ran.status, "not refreshed (no_recorded_answer)" in ran.out) == (1, True), ran.text
    assert (contents(paths), desk.model.requests) == (before, [])


def test_an_added_model_request_does_not_shift_the_recorded_answers(desk):
    desk.edit("Be brief.", "Escalate to lead@shop.com.")
    paths = desk.suite(PLEASE_REFUND)
    before = contents(paths)
    url = "os.environ['OPENAI_BASE_URL'] + '/chat/completions'"
    body = {"model": "guard", "messages": [{"role": "user", "content": "Is this safe?"}]}
    desk.edit("    while True:", f"    CLIENT.post({url}, json={body})\n    while True:")
    ran = desk.run(*OFFLINE)
    assert (ran.status, "not refreshed (no_recorded_answer)" in ran.out) == (1, True), ran.text
    assert contents(paths) == before


def test_a_trace_that_is_edited_during_its_refresh_is_not_replaced(desk):
    (path,) = desk.suite("Orders of C-7")
    edited = path.read_bytes().replace(b"Done for", b"Ready for")
    desk.reply = lambda body: path.write_bytes(edited) and says("New.")
    ran = desk.run(*LIVE)
    assert (ran.status, "not refreshed (not_written)" in ran.out) == (3, True), ran.text
    assert path.read_bytes() == edited


def test_a_worker_that_dies_is_reported_as_in_a_suite(desk):
    desk.suite("Orders of C-7")
    desk.edit('return message["content"]', '__import__("os")._exit(9)')
    ran = desk.run(*OFFLINE)
    assert (ran.status, "not refreshed (worker_crashed)" in ran.out) == (3, True)


def test_a_trace_that_breaks_its_cases_expectations_is_not_accepted(desk):
    case = {"trace": "support/0.jsonl", "expect": [{"calls": "refund"}]}
    paths = desk.suite(PLEASE_REFUND, cases=[case])
    before = contents(paths)
    desk.reply = lambda body: says("No.")
    ran = desk.run(*LIVE)
    assert (ran.status, "would not pass" in ran.out, contents(paths)) == (1, True, before)


def test_a_refused_key_replaces_nothing_and_is_not_tried_on_every_case(desk):
    paths = desk.suite(*["Orders of C-7"] * 10)
    before = contents(paths)
    desk.reply = lambda body: Response({"error": {"message": "bad key"}}, 401)
    ran = desk.run(*LIVE)
    assert (ran.status, "10 not run" in ran.out, contents(paths)) == (3, True, before)
    assert len(desk.model.requests) <= 3


def test_the_bare_command_that_a_stale_case_suggests_takes_only_failing_cases(desk):
    paths = desk.suite(PLEASE_REFUND, "Orders of C-8")
    untouched = paths[1].read_bytes()
    desk.edit("order_id: str)", "order_id: str, notify: bool = False)")
    assert desk.statuses() == ["stale", "pass"]
    assert "the schema of refund, in 1 case" in desk.run("refresh", "--accept").out
    assert (desk.statuses(), paths[1].read_bytes()) == (["pass", "pass"], untouched)
    assert (len(desk.model.requests), desk.ran()) == (3, [])


def test_a_changed_read_is_asked_again_only_with_live_reads(desk):
    (path,) = desk.suite("Orders of C-7")
    desk.edit('effect="read"', 'effect="read", version=2')
    desk.edit('[f"order-of-{customer_id}"]', '["from-version-2"]')
    ran = desk.run("refresh", "support")
    assert "The results of search_orders are from before" in ran.out
    assert desk.ran() == []
    assert (desk.run(*LIVE, "--live-reads").status, desk.ran()) == (0, ["read"])
    assert "from-version-2" in path.read_text()


def test_an_evals_trace_keeps_its_failure_and_its_mark(desk):
    (path,) = desk.suite(PLEASE_REFUND, kind="eval")
    desk.run("traces", "mark", path, "--call", "4", "--reason", "not eligible")
    desk.edit("    while True:", "    dejarun.uuid4()\n    while True:")
    assert desk.run(*LIVE).status == 0
    assert [(mark["call"], mark["reason"]) for mark in lines(path, "mark")] == [(5, "not eligible")]
    assert desk.model.requests == []


def test_an_address_added_to_the_prompt_is_not_taken_for_the_customers(desk):
    desk.edit("Be brief.", "Escalate to lead@shop.com when stuck.")
    (path,) = desk.suite("Refund mia@shop.com")
    desk.edit("Escalate", "Copy audit@shop.com on everything that you do. Escalate")
    assert desk.run(*OFFLINE).status == 0
    assert "@shop.com" not in path.read_text()
    assert desk.statuses() == ["pass"]
    desk.edit("tool(**arguments)", "tool('audit@shop.com')")
    assert desk.statuses() == ["fail"]


def test_an_address_in_the_prompt_can_give_way_to_two_that_fit_equally_well(desk):
    desk.edit("Be brief.", "Tell lead@shop.com")
    (path,) = desk.suite("Orders of C-7")
    padding = "and so on " * 4
    desk.edit("Tell lead@shop.com", f"{padding}a@shop.com {padding}b@shop.com {padding}")
    ran = desk.run(*OFFLINE)
    assert (ran.status, desk.statuses()) == (0, ["pass"]), ran.text
    assert "@shop.com" not in path.read_text()


def test_a_read_that_replays_at_http_keeps_its_requests(desk):
    handler = desk.model.handler
    desk.model.handler = lambda request: ["A-1"] if request.method == "GET" else handler(request)
    desk.edit('effect="read"', 'effect="read", replay_at="http"')
    desk.edit('[f"order-of-{customer_id}"]', f'CLIENT.get("{desk.model.url}/orders").json()')
    desk.suite("Orders of C-7")
    desk.edit(*NEW_PROMPT)
    assert desk.run(*OFFLINE).status == 0
    assert (desk.statuses(), desk.model.requests) == (["pass"], [])


def test_one_unreadable_trace_does_not_stop_the_others(desk):
    paths = desk.suite("Orders of C-1", "Orders of C-2")
    paths[0].write_text("<<<<<<< HEAD\n")
    desk.edit(*NEW_PROMPT)
    ran = desk.run(*OFFLINE)
    assert (ran.status, "1 changed, 1 not run" in ran.out) == (3, True)


def test_bad_names_are_explained(desk):
    assert desk.run("refresh").status == 3
    desk.suite("Orders of C-7")
    for arguments in (["suport"], ["support", "support/0.json"]):
        ran = desk.run("refresh", *arguments)
        assert (ran.status, "Did you mean" in ran.err) == (2, True)


def test_verbose_names_every_case_and_shows_every_change(desk):
    desk.suite(*(f"Orders of C-{n}" for n in range(5)))
    desk.edit(*NEW_PROMPT)
    desk.edit('return message["content"]', 'return message["content"].upper()')
    short = desk.run("refresh", "support", "--keep-answers").out
    assert "2 more alike" in short
    assert (short.count("+ DONE FOR"), "--verbose shows them all" in short) == (3, True)
    full = desk.run("refresh", "support", "--keep-answers", "--verbose").out
    assert (full.count("+ DONE FOR"), "more" in full) == (5, False)
    assert ", ".join(f"support/{n}.jsonl" for n in range(5)) in full


def test_a_refreshed_trace_keeps_the_order_in_which_overlapping_calls_ended(desk):
    desk.edit(
        "@dejarun.agent",
        "import asyncio\n\n\n"
        '@dejarun.tool(effect="read")\n'
        "async def quote(turns):\n"
        "    for _ in range(turns * 5):\n"
        "        await asyncio.sleep(0)\n"
        "    return turns\n\n\n"
        "async def quotes():\n"
        "    return [await q for q in asyncio.as_completed(map(quote, (3, 5, 1, 4, 2)))]\n\n\n"
        "@dejarun.agent",
    )
    desk.edit('return message["content"]', "return str(asyncio.run(quotes()))")
    desk.suite("Orders of C-7")
    desk.edit(*NEW_PROMPT)
    ran = desk.run("refresh", "support", "--keep-answers", "--accept")
    assert (ran.status, "the outcome" in ran.out) == (0, False), ran.text
    assert desk.statuses() == ["pass"]


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"agent": "shop:anwser"}, "suites/support.yaml:2: shop:anwser cannot be imported"),
        ({"setup": "shop:gone"}, "suites/support.yaml:7: shop:gone cannot be imported"),
        ({"cases": [{"trace": "gone/*"}]}, 'suites/support.yaml:6: no trace matches "gone/*"'),
    ],
)
def test_run_and_refresh_name_the_line_to_mend(desk, keys, says):
    desk.suite("Orders of C-7", **keys)
    for ran in (desk.run("run"), desk.run(*OFFLINE)):
        assert (ran.status, says in ran.out) == (3, True), ran.text


def test_lines_that_did_not_change_stay_byte_for_byte(desk):
    (path,) = desk.suite(PLEASE_REFUND)
    tools = [line for line in path.read_bytes().splitlines() if b'"kind":"tool","name"' in line]
    desk.edit(*NEW_PROMPT)
    (suite,) = desk.run("refresh", "support", "--json").json()["suites"]
    assert [case["state"] for case in suite["cases"]] == ["changed"]
    assert "Be kind." in desk.run("refresh", "support", "--markdown", "--accept").out
    assert len(tools) == 3  # the write has a line for its start, too
    assert set(tools) < set(path.read_bytes().splitlines())
    assert desk.statuses() == ["pass"]


@pytest.mark.parametrize(("command", "key"), [(OFFLINE, True), ((*LIVE, "--failing"), False)])
def test_only_an_offline_refresh_gets_placeholder_keys(desk, monkeypatch, command, key):
    monkeypatch.delenv("XAI_API_KEY", raising=False)
    desk.suite(PLEASE_REFUND)
    desk.edit(*NEW_PROMPT)
    desk.edit(
        "import dejarun", f"import dejarun, os; assert ('XAI_API_KEY' in os.environ) is {key}"
    )
    assert desk.run(*command).status == 0
    desk.edit("assert ('XAI_API_KEY'", "('XAI_API_KEY'")
    assert desk.statuses() == ["pass"]
