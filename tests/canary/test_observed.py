"""Observed canaries: the results of an agent's tools in production's traces."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

import msgspec
import pytest

from dejarun.canary import accepting
from dejarun.jobs import open_history
from dejarun.trace import storage
from dejarun.trace.events import Call, End, Header, Raised
from tests.support.http import serve
from tests.support.runs import python

START = datetime(2026, 3, 1, tzinfo=UTC)
ORDER = {"id": 7, "eta": "Friday", "lines": [{"sku": "a", "qty": 1}]}
NO_ETA = {"id": 7, "lines": [{"sku": "a", "qty": 1}]}
DOWN = Raised("ConnectError", "httpx", "refused")
SAMPLE = Path(__file__).parents[1] / "fixtures" / "baseline-2-observed.json"


@pytest.fixture
def runs(watch):
    """Writes `n` runs, a minute apart, in which each tool gives this result. Gives their ids."""
    numbers, folder = count(), storage.open(watch.root / "traces")
    watch.write("config.yaml", "traces: {dir: traces, retention: 9999d}")
    watch.define({"observe": {"agent": "answer"}})

    def write(n, agent="answer", release=None, schema="s1", **results):
        ids = []
        for _, number in zip(range(n), numbers, strict=False):
            ids.append(f"{number:016x}")
            started, tools = START + timedelta(minutes=number), dict.fromkeys(results, schema)
            lines = [Header(2, ids[-1], agent, started, release=release, tools=tools)]
            for name, result in results.items():
                outcome = {"error" if isinstance(result, Raised) else "result": result}
                lines.append(Call(len(lines), "tool", name, "write", {}, **outcome))
            lines.append(End("ok", len(results)))
            folder.save("".join(f"{msgspec.json.encode(line).decode()}\n" for line in lines))
        return ids

    return write


@pytest.mark.parametrize(
    ("before", "after", "code", "path"),
    [
        (ORDER, NO_ETA, "field_removed", "$.eta"),
        (json.dumps(ORDER), json.dumps(ORDER | {"id": "7"}), "type_changed", "$.id"),
        (ORDER, ORDER | {"lines": [{"sku": "a", "qty": None}]}, "now_null", "$.lines[*].qty"),
        (
            [{"text": json.dumps(ORDER)}],
            [{"text": json.dumps(NO_ETA)}],
            "field_removed",
            "$[*].text.eta",
        ),
        (
            str([ORDER | {"gift": None}]),
            str([NO_ETA | {"gift": None}]),
            "field_removed",
            "$[*].eta",
        ),
        ({"a": 1}, {}, "field_removed", "$.a"),
        (ORDER, "Down for the night", "type_changed", "$"),
        (ORDER, DOWN, "tool_raised", None),
        ("Sent", "Error: no such mailbox", "tool_raised", None),
    ],
)
def test_a_change_fails_once_five_runs_show_it(runs, watch, before, after, code, path):
    runs(20, order=before, stock={"n": 1})
    watch.record()
    *_, good = runs(2, order=before)
    bad, *_ = runs(4, order=after, stock={"n": 2})
    assert watch.verdict() == ("pass", [])
    runs(1, order=after)
    assert watch.verdict() == ("fail", [code])
    (finding,) = watch.findings
    assert (finding.get("path"), finding["traces"]) == (path, [good, bad])
    assert (
        finding["message"].startswith("order: ") and "since 2026-03-01 00:22" in finding["message"]
    )
    assert ("accept" in finding) == bool(path)
    runs(3, order=before)
    assert watch.verdict() == ("pass", ["unsteady"] if path else [])


@pytest.mark.parametrize(
    "odd",
    [
        ORDER | {"lines": []},
        {"id": 8, "eta": "", "lines": [{"sku": "b", "qty": 1.5}], "more": 1},
        "No such order",
        {},
    ],
)
def test_what_was_there_only_at_times_is_not_watched(runs, watch, odd):
    runs(20, order=ORDER | {"gift": True})
    runs(2, order=ORDER)
    runs(1, order="No such order")
    runs(1, order={})
    watch.record()
    runs(8, order=odd)
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize(("bad", "code"), [(NO_ETA, "field_removed"), (DOWN, "tool_raised")])
@pytest.mark.parametrize(("length", "later"), [(6, 60), (30, 250)])
def test_a_change_that_came_and_went_between_runs_fails_once(
    runs, watch, monkeypatch, bad, code, length, later
):
    monkeypatch.setattr("dejarun.canary.observed.traces._SAMPLED", 100)
    runs(20, order=ORDER)
    watch.record()
    *_, good = runs(11, order=ORDER)
    first, *_ = runs(length, order=bad)
    runs(later, order=ORDER)
    assert watch.verdict() == ("fail", [code])
    (finding,) = watch.findings
    assert finding["traces"] == [good, first] and "accept" not in finding
    assert "from 2026-03-01 00:31 UTC, and had passed by 2026-03-01 0" in finding["message"]
    assert watch.verdict() == ("inconclusive", ["nothing_observed"])
    runs(1, order=ORDER)
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize(
    ("old", "new"), [('"format":2', '"format":99'), ('{"type":"call"', "{{"), ("{", "\0")]
)
def test_new_traces_that_cannot_be_read_are_an_error_and_no_quiet_hour(runs, watch, old, new):
    runs(20, order=ORDER)
    watch.record()
    runs(1, order=ORDER)
    assert watch.verdict() == ("pass", [])
    for id in runs(3, order=NO_ETA):
        file = Path(storage.open(watch.root / "traces").find(id))
        file.write_text(file.read_text().replace(old, new))
    assert watch.verdict() == watch.verdict() == ("error", ["trace_unreadable"])
    runs(1, order=ORDER)
    assert watch.verdict() == ("pass", [])


@contextmanager
def arriving_late(watch, ids):
    """Keep these traces out of the folder until the block ends."""
    folder = storage.open(watch.root / "traces")
    held = {(file := Path(folder.find(id))): file.read_bytes() for id in ids}
    for file in held:
        file.unlink()
    yield
    for file, data in held.items():
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("later", "status"), [(0, "fail"), (5, "inconclusive"), (250, "inconclusive")]
)
@pytest.mark.parametrize("hours", [1, 48])
def test_traces_that_arrive_late_are_judged_once(runs, watch, monkeypatch, hours, later, status):
    runs(20, order=ORDER, stock={"n": 1})
    watch.record()
    runs(9, order=ORDER)
    with arriving_late(watch, runs(6, order=NO_ETA)):
        monkeypatch.setitem(globals(), "START", START + timedelta(hours=hours))
        runs(later, order=ORDER), runs(1, stock={"n": 1})
        assert watch.verdict() == ("pass", [])
    assert watch.verdict() == ("fail", ["field_removed"])
    assert watch.verdict()[0] == status


def test_scattered_failures_that_arrive_late_together_are_no_streak(runs, watch):
    slow = []
    runs(40, order=ORDER)
    watch.record()
    for _ in range(8):
        runs(2, stock={"n": 1}), runs(5, order=ORDER)
        slow += runs(1, order=DOWN)
    with arriving_late(watch, slow):
        runs(250, order=ORDER)
        assert watch.verdict()[0] == "pass"
    assert watch.verdict()[0] == "pass"


def test_a_folder_that_was_away_does_not_tell_a_past_change_again(runs, watch):
    runs(20, order=ORDER)
    watch.record()
    runs(9, order=ORDER), runs(9, order=NO_ETA), runs(250, order=ORDER)
    assert watch.verdict() == ("fail", ["field_removed"])
    away = (watch.root / "traces").rename(watch.root / "away")
    assert watch.verdict()[0] == "inconclusive"
    away.rename(watch.root / "traces")
    assert watch.verdict()[0] == "inconclusive"


def test_a_note_from_an_earlier_release_does_not_tell_a_past_change_again(runs, watch):
    runs(20, order=ORDER)
    watch.record()
    runs(9, order=ORDER), runs(9, order=NO_ETA), runs(250, order=ORDER)
    assert watch.verdict() == ("fail", ["field_removed"])
    deployment = watch.load()
    with open_history(deployment) as store:
        (job,) = deployment.jobs
        key = f"observed.1 {store.latest()[job].result.cases[0].name}"
        old = {name: value for name, value in store.note(job, key).items() if name != "listed"}
        store.set_note(job, key, old)
    assert watch.verdict() == watch.verdict() == ("inconclusive", ["nothing_observed"])


def test_a_past_streak_that_chance_explains_is_no_change(runs, watch):
    runs(20, order=ORDER)
    watch.record()
    for length in (2, 5, 1, 3, 2):
        runs(length, order=NO_ETA)
        runs(6, order=ORDER)
    assert watch.verdict() == ("pass", ["unsteady"])


@pytest.mark.parametrize("odd", [{"found": []}, {"found": None}, {"status": "error", "why": "x"}])
def test_an_empty_or_failed_result_leaves_the_fields_of_the_others_watched(runs, watch, odd):
    runs(20, search={"found": [ORDER]})
    runs(2, search=odd)
    watch.record()
    runs(5, search={"found": [NO_ETA]})
    assert watch.verdict() == ("fail", ["field_removed"])
    assert watch.findings[0]["path"] == "$.found[*].eta"


@pytest.mark.parametrize(
    ("usual", "odd", "later", "path"),
    [
        (ORDER, {"message": "No such order"}, NO_ETA, "$.eta"),
        (ORDER, {"id": 7, "state": "archived"}, NO_ETA, "$.eta"),
        (ORDER, ["No such order"], NO_ETA, "$.eta"),
        ({"eta": "Friday"}, {"message": "No such order"}, {"day": "Friday"}, "$.eta"),
        ([ORDER], {"message": "No orders"}, [NO_ETA], "$[*].eta"),
        ([ORDER], [ORDER, {"more": True}], [NO_ETA], "$[*].eta"),
        ({"found": [ORDER]}, {"found": []}, {"found": [NO_ETA]}, "$.found[*].eta"),
        ({"order": ORDER}, {"order": {"why": "gone"}}, {"order": NO_ETA}, "$.order.eta"),
    ],
)
def test_one_odd_result_while_learning_leaves_the_fields_watched(
    runs, watch, usual, odd, later, path
):
    runs(19, order=usual)
    runs(1, order=odd)
    watch.record()
    for result in (usual, odd, usual):
        runs(1, order=result)
    assert watch.verdict() == ("pass", [])
    runs(5, order=later)
    assert watch.verdict() == ("fail", ["field_removed"])
    assert watch.findings[0]["path"] == path


@pytest.mark.parametrize("messages", [12, 25])
def test_a_tool_that_gives_a_list_or_a_message_has_its_items_watched(runs, watch, messages):
    runs(25, find=[ORDER])
    runs(messages, find={"message": "No orders"})
    watch.record()
    runs(5, find={"message": "No orders"})
    assert watch.verdict() == ("pass", [])
    runs(5, find=[NO_ETA])
    assert watch.verdict() == ("fail", ["field_removed"])
    assert watch.findings[0]["path"] == "$[*].eta"


def test_recording_again_takes_in_a_new_form_that_few_runs_have_yet(runs, watch):
    runs(60, order=ORDER)
    watch.record()
    runs(5, order={"data": ORDER})
    assert "accepted: order: $.eta was removed" in watch.record().out
    runs(5, order={"data": ORDER})
    assert watch.verdict() == ("pass", [])


def test_a_run_from_a_clock_that_is_ahead_does_not_blind_it(runs, watch, monkeypatch):
    runs(20, order=ORDER)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "START", START.replace(year=2999))
        runs(1, order=ORDER)
    watch.record()
    runs(9, order=NO_ETA)
    assert watch.verdict() == ("fail", ["field_removed"])


def test_an_agent_may_have_a_colon_in_its_name(runs, watch):
    watch.define({"observe": {"agent": "team:answer"}})
    runs(20, agent="team:answer", order=ORDER)
    watch.record()
    runs(5, agent="team:answer", order=NO_ETA)
    runs(5, order=ORDER)
    assert watch.verdict() == ("fail", ["field_removed"])


def test_errors_and_empty_lists_neither_make_nor_break_a_streak(runs, watch):
    runs(20, find=[ORDER])
    runs(5, find=DOWN)
    watch.record()
    for _ in range(5):
        runs(1, find=[NO_ETA])
        runs(1, find=DOWN)
        runs(1, find=[])
    assert watch.verdict() == ("fail", ["field_removed"])


def test_it_learns_by_itself_and_quiet_is_no_pass_and_no_alert(runs, watch):
    with serve(lambda request: "ok") as inbox:
        config = {"traces": {"dir": "traces"}, "alerts": [{"type": "webhook", "url": inbox.url}]}
        watch.write("config.yaml", config)
        assert watch.run("check").status == 0
        assert watch.verdict() == ("inconclusive", ["nothing_observed"])
        runs(20, order=ORDER)
        runs(3, refund={"id": 1})
        runs(30, agent="other", refund={"id": 1})
        assert watch.verdict() == ("inconclusive", ["nothing_observed", "not_watched"])
        assert "refund (3 results)" in watch.findings[1]["message"]
        runs(17, order=ORDER, refund={"id": 1})
        assert watch.verdict() == ("pass", [])
        assert watch.verdict() == watch.verdict() == ("inconclusive", ["nothing_observed"])
        assert inbox.requests == []
        runs(5, refund={"ref": 1})
        assert watch.verdict() == watch.verdict() == ("fail", ["field_removed"])
        runs(5, order={"eta": "", "lines": ORDER["lines"]})
        assert watch.verdict() == ("fail", ["field_removed"] * 2)
        assert [request.json["state"] for request in inbox.requests] == ["firing"] * 2
    assert not watch.baseline.exists()


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ({}, ""),
        ({"release": "v2"}, "; our release changed then, from v1 to v2"),
        ({"schema": "s2"}, "; the tool's schema changed at that moment"),
    ],
)
def test_it_finds_when_a_long_streak_began_and_what_of_ours_changed(runs, watch, ours, words):
    runs(20, order=ORDER, release="v0")
    watch.record()
    *_, good = runs(30, order=ORDER, release="v1")
    runs(9, stock=1)
    bad, *_ = runs(70, order=NO_ETA, **{"release": "v1"} | ours)
    watch.verdict()
    assert watch.findings[0]["traces"] == [good, bad]
    assert watch.findings[0]["message"].endswith(f"since 2026-03-01 00:59 UTC{words}")


def test_after_a_new_type_is_accepted_the_old_one_fails(runs, watch):
    runs(20, order=ORDER)
    watch.record()
    runs(6, order=ORDER)
    runs(5, order=ORDER | {"id": "7"})
    watch.verdict()
    watch.accept()
    runs(1, order=ORDER | {"id": "8"})
    assert watch.verdict() == ("pass", [])
    runs(5, order=ORDER)
    assert watch.verdict() == ("fail", ["type_changed"])


def test_only_the_change_that_was_shown_is_accepted(runs, watch):
    runs(20, order=ORDER)
    watch.verdict()
    runs(5, order=NO_ETA)
    watch.verdict()
    runs(5, order={"lines": ORDER["lines"]})
    plan = watch.accept()
    watch.verdict()
    assert [finding["path"] for finding in watch.findings] == ["$.id"]
    assert accepting.undo(watch.load(), plan)
    assert watch.verdict() == ("fail", ["field_removed"] * 2)
    watch.record()
    runs(1, order={"lines": ORDER["lines"]})
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize("place", ["observe", "case"])
def test_tools_and_ignore_narrow_it(runs, watch, place):
    case = {"observe": {"agent": "shop:answer"}, "ignore": ["eta"]}
    (case["observe"] if place == "observe" else case)["tools"] = ["get_*"]
    watch.define(case)
    runs(20, get_order=ORDER, refund=ORDER)
    watch.record()
    runs(5, get_order=NO_ETA, refund=DOWN)
    assert watch.verdict() == ("pass", [])


def test_the_baseline_has_its_format_and_no_value(runs, watch):
    runs(20, order=ORDER | {"by": {"user1@redacted.example": 1, "C-77": 2}}, release="v1")
    watch.record()
    assert json.loads(watch.baseline.read_text()) == json.loads(SAMPLE.read_text())
    runs(1, order=ORDER | {"by": {"C-8": 1}})
    assert "unchanged" in watch.record().out
    watch.define({"observe": {"agent": "other"}})
    assert watch.verdict() == ("error", ["baseline_outdated"])


def test_a_busy_day_is_read_only_as_far_as_needed(runs, watch, monkeypatch):
    runs(20, order=ORDER)
    watch.record()
    runs(120, order=ORDER)
    monkeypatch.setattr("dejarun.canary.observed.traces._LEAST_READ", 60)
    monkeypatch.setattr("dejarun.canary.observed.traces._SAMPLED", 11)
    opened, real = set(), open
    monkeypatch.setattr(
        "builtins.open", lambda path, *a, **k: opened.add(path) or real(path, *a, **k)
    )
    assert watch.verdict() == ("pass", [])
    newest, sampled = 60, 6
    assert sum(str(path).endswith(".jsonl") for path in opened) == newest + sampled


AGENT = """
import json, os, dejarun, httpx

@dejarun.tool(effect="read")
def track(parcel):
    return httpx.get(f"{os.environ['CARRIER']}/parcels/{parcel}").json()

@dejarun.agent
def answer(parcel):
    return track(parcel)["eta"]

@dejarun.tool(effect="write")
def refund():
    return json.loads(os.environ["REFUND"])

@dejarun.agent
def settle():
    refund()

def serve(times):
    for parcel in range(times):
        try:
            answer(parcel % 2)
        except KeyError:
            pass
"""


def test_a_real_agent_has_its_http_watched_and_its_impact_told(site, watch, monkeypatch):
    api = site({"/parcels/0": ORDER, "/parcels/1": ORDER})
    monkeypatch.setenv("CARRIER", api.url)
    watch.write("shop.py", AGENT)
    suite = {"kind": "replay", "agent": "shop:answer", "dry_run": True}
    watch.write("suites/s.yaml", suite | {"cases": [{"name": "t", "trace": "t.jsonl"}]})
    watch.define({"observe": {"agent": "answer"}})
    first = "shop.serve(20)\nwith dejarun.record('suites/t.jsonl'): shop.answer(1)"
    assert python(f"import dejarun, shop\n{first}", cwd=watch.root).returncode == 0
    watch.record()
    api.pages |= {"/parcels/0": NO_ETA, "/parcels/1": NO_ETA}
    assert python("import shop; shop.serve(5)", cwd=watch.root).returncode == 0
    api.requests.clear()
    (case,) = watch.cases()
    (finding,) = case["findings"]
    assert finding["message"].startswith("track: GET /parcels/{id}: $.eta was removed")
    assert (case["impact"], case["old_evidence"], api.requests) == ("breaks", ["s/t"], [])
    assert watch.run(*finding["accept"].split()[1:], "--yes").status == 0
    assert watch.verdict() == ("inconclusive", ["nothing_observed"])


def test_a_write_is_watched_and_what_it_returns_reaches_the_model(watch, monkeypatch):
    watch.write("shop.py", AGENT)
    suite = {"kind": "replay", "agent": "shop:settle", "dry_run": True}
    watch.write("suites/s.yaml", suite | {"cases": [{"name": "t", "trace": "t.jsonl"}]})
    watch.define({"observe": {"agent": "settle"}})
    settle = "import dejarun, shop\nfor _ in range(20): shop.settle()\n"
    monkeypatch.setenv("REFUND", json.dumps(ORDER))
    python(f"{settle}with dejarun.record('suites/t.jsonl'): shop.settle()", cwd=watch.root)
    watch.record()
    monkeypatch.setenv("REFUND", json.dumps(NO_ETA))
    python(settle, cwd=watch.root)
    (case,) = watch.cases()
    assert (case["status"], case["impact"]) == ("fail", "changes")


def test_a_result_that_could_not_be_recorded_is_no_null(watch):
    watch.define({"observe": {"agent": "answer"}})
    agent = (
        "import dejarun\n"
        "@dejarun.tool(effect='read')\ndef order(): return {'id': %s}\n"
        "@dejarun.agent\ndef answer(): order()\n"
        "for _ in range(20): answer()"
    )
    python(agent % "1", cwd=watch.root)
    watch.record()
    python(agent % "object()", cwd=watch.root)
    assert "order" in json.loads(watch.baseline.read_text())["tools"]
    assert watch.verdict() == ("inconclusive", ["nothing_observed"])


def test_imported_runs_count(watch):
    def load(name, n, result, cut=None):
        def run(number):
            call = {"id": "c", "type": "function", "function": {"name": "order", "arguments": "{}"}}
            messages = [
                {"role": "user", "content": f"{name} {number}"},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": json.dumps(result)[:cut]},
                {"role": "assistant", "content": "Done"},
            ]
            return json.dumps({"model": "m", "messages": messages})

        watch.write(name, "\n".join(map(run, range(n))))
        assert watch.run("import", name, "--agent", "answer").status == 0

    watch.define({"observe": {"agent": "answer"}})
    load("a.jsonl", 20, ORDER)
    watch.record()
    load("cut.jsonl", 5, ORDER, cut=30)
    assert watch.verdict() == ("inconclusive", ["nothing_observed"])
    load("b.jsonl", 5, NO_ETA)
    assert watch.verdict() == ("fail", ["field_removed"])
