import json
import os
import runpy
import threading

import pytest

import dejarun
from dejarun.jobs import Runner
from tests.support.cli import Project
from tests.support.runs import lines

AGENT = """
    import os, sys, time
    from datetime import datetime
    import dejarun

    PROMPT = os.environ.get("PROMPT", "Be brief.")

    @dejarun.tool(effect="model")
    def think(messages: list) -> str:
        return "a thought"

    @dejarun.tool(effect="read", version=os.environ.get("VERSION"))
    def stock(item: str) -> int:
        return 3

    @dejarun.tool(effect="write")
    def sell(item: str) -> str:
        open(os.environ["LEDGER"], "a").write(item)
        return "sold"

    @dejarun.agent(name="shop", prompt=PROMPT)
    def answer(task: str) -> str:
        if os.environ.get("CHANGED"):
            if task == "hang":
                time.sleep(600)
            if task == "crash":
                os._exit(1)
            if task == "exit":
                sys.exit(0)
            if task == "other":
                return str(stock("b"))
        if task == "think":
            return think([{"role": "system", "content": PROMPT}, {"role": "user", "content": "?"}])
        if task == "today":
            return f"{datetime.now():%Y-%m-%d %H}"
        return sell("a") if task == "sell" else str(stock("a")) + os.environ.get("CHANGED", "")
"""
TUNED = """
import gc, dejarun

gc.set_threshold(wanted := gc.get_threshold()[0] * 3)

@dejarun.agent(name="tuned")
def answer():
    return [gc.isenabled(), gc.get_threshold()[0] == wanted < 10**5]
"""


class Shop(Project):
    def record(self, *tasks):
        answer = runpy.run_path(str(self.root / "shop.py"))["answer"]
        for task in tasks:
            with dejarun.record(self.root / f"suites/{task}.jsonl"):
                answer(task)

    def replay(self, cases=({"trace": "*.jsonl"},), **suite):
        suite = {"kind": "replay", "agent": "shop:answer", "concurrency": 1} | suite
        self.write("suites/shop.yaml", suite | {"cases": list(cases)})
        ran = self.run("run", "--json")
        self.findings = {c["name"]: c["findings"] for c in ran.json()["jobs"][0]["cases"]}
        return ran.status, {
            case["name"].removesuffix(".jsonl"): (
                case["status"],
                *(finding["code"] for finding in case["findings"]),
            )
            for case in ran.json()["jobs"][0]["cases"]
        }


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    return Shop(tmp_path, {"shop.py": AGENT})


def test_each_bad_case_spoils_only_itself(shop):
    shop.record("crash", "exit", "other", "sell", "think", "torn")
    torn = shop.root / "suites/torn.jsonl"
    torn.write_bytes(torn.read_bytes()[:-9])
    shop.write("suites/corrupt.jsonl", b"\x00\x01")
    assert shop.replay(env={"CHANGED": "!"}) == (
        1,
        {
            "corrupt": ("error", "trace_unreadable"),
            "crash": ("error", "worker_crashed"),
            "exit": ("fail", "call_not_made", "outcome_changed"),
            "other": ("fail", "unrecorded_call"),
            "sell": ("fail", "write_blocked"),
            "think": ("pass",),
            "torn": ("inconclusive", "trace_incomplete"),
        },
    )
    assert "dejarun refresh shop other.jsonl" in shop.findings["other.jsonl"][0]["remedy"]
    assert (shop.root / "ledger").read_text() == "a"


def test_every_case_runs_with_the_collector_as_its_module_tuned_it(shop):
    shop.write("tuned.py", TUNED.encode())
    for name in ("first", "second"):
        with dejarun.record(shop.root / f"suites/{name}.jsonl"):
            dejarun.agent(name="tuned")(lambda: [True, True])()
    assert shop.replay(agent="tuned:answer") == (0, {"first": ("pass",), "second": ("pass",)})


def test_a_hang_is_an_error_at_the_timeout(shop):
    shop.record("hang")
    assert shop.replay(env={"CHANGED": "!"}, timeout="1s") == (3, {"hang": ("error", "timeout")})


def test_a_stale_trace_never_passes(shop):
    shop.record("stock", "sell")
    assert shop.replay(env={"VERSION": "2"}, dry_run=True) == (
        1,
        {"sell": ("pass",), "stock": ("stale", "stale_trace")},
    )


def test_a_changed_prompt_fails_or_is_a_notice(shop):
    shop.record("think")
    changed = {"PROMPT": "Be kind."}
    assert shop.replay(env=changed) == (1, {"think": ("fail", "unrecorded_call")})
    assert shop.findings["think.jsonl"][0]["cause"] == "prompt"
    assert shop.replay(env=changed, prompt_change="notice") == (
        0,
        {"think": ("pass", "prompt_changed")},
    )


def test_expectations_replace_the_outcome_and_a_loose_case_counts_its_misses(shop):
    shop.record("stock", "other")
    cases = [
        {"name": "outcome", "trace": "stock.jsonl"},
        {"name": "met", "trace": "stock.jsonl", "expect": [{"says": "3!"}]},
        {"name": "unmet", "trace": "stock.jsonl", "expect": [{"never_calls": "stock"}]},
        {"name": "loose", "trace": "other.jsonl", "mode": "loose", "max_misses": 1},
    ]
    assert shop.replay(cases, env={"CHANGED": "!"})[1] == {
        "outcome": ("fail", "outcome_changed"),
        "met": ("pass",),
        "unmet": ("fail", "call_forbidden"),
        "loose": ("pass", "miss"),
    }


def test_a_workers_clock_starts_at_the_traces_start_in_its_zone(shop):
    shop.record("today")
    path = shop.root / "suites/today.jsonl"
    header, given, end = lines(path)
    header |= {"started": "2020-02-29T23:30:00Z", "zone": "Asia/Tokyo"}
    end |= {"result": "2020-03-01 08"}
    path.write_text("".join(json.dumps(line) + "\n" for line in (header, given, end)))
    zone = os.environ.get("TZ")
    assert shop.replay() == (0, {"today": ("pass",)})
    assert shop.replay(clock="real") == (1, {"today": ("fail", "outcome_changed")})
    assert os.environ.get("TZ") == zone


def test_a_write_at_import_is_not_run(shop):
    shop.record("stock")
    shop.write("eager.py", "from shop import answer, sell\nsell('at import')\n")
    assert shop.replay(agent="eager:answer") == (3, {"stock": ("error", "agent_not_run")})
    assert not (shop.root / "ledger").exists()


def test_a_case_that_a_stopped_job_did_not_reach_is_no_pass(shop):
    shop.record("count")
    assert shop.replay()[0] == 0
    (stopping := threading.Event()).set()
    with Runner(shop.load()) as runner:
        (case,) = runner.run("shop", stopping=stopping).cases
    assert (case.status, [each.code for each in case.findings]) == ("inconclusive", ["stopped"])
