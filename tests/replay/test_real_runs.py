"""All the public tau-bench runs, recorded through the openai SDK and replayed as suites."""

import pytest

from tests.support import REPO, needs_shared
from tests.support.cli import Project
from tests.support.model import chat_model

pytestmark = [needs_shared, pytest.mark.xdist_group("real-runs")]

CHANGED_AGENT = """
    import os
    from tests.support import tau

    call_tool, change = tau.call_tool, os.environ["CHANGE"]

    def changed_once(name, arguments):
        tau.call_tool = call_tool
        if change == "argument":
            first = next(iter(arguments), "added")
            return call_tool(name, arguments | {first: "changed"})
        if change == "extra":
            call_tool(name, arguments)
            return call_tool(name, arguments)
        # Dropped, with the very answer that the call would have had: the model sees no change.
        from dejarun.boundary.core.run import current_scope
        calls = current_scope().run.trace.calls
        return next(call.result for call in calls if call.name == name)

    def converse(*args):
        tau.call_tool = changed_once
        return tau.converse(*args)
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    from tests.support import tau

    project, with_tools = Project(tmp_path_factory.mktemp("tau")), set()
    with chat_model(tau.next_answer) as model:
        for number, run in enumerate(tau.runs()):
            tau.record(run, project.root / f"suites/runs/{number}.jsonl", model.url)
            model.requests.clear()
            if any(message.get("tool_calls") for message in run["messages"]):
                with_tools.add(f"runs/{number}.jsonl")
    project.write("changed.py", CHANGED_AGENT)
    return project, with_tools


def run_suite(project, agent, **env):
    witness = project.root / "a-tool-body-ran"
    env |= {"PYTHONPATH": str(REPO), "TAU_BODY_RAN": str(witness)}
    cases = [{"trace": "runs/*.jsonl"}]
    suite = {"kind": "replay", "agent": agent, "dry_run": True, "env": env, "cases": cases}
    project.write("suites/tau.yaml", suite)
    ran = project.run("run", "--json")
    assert not witness.exists()
    return ran.status, ran.json()["jobs"][0]["cases"]


def test_every_run_replays_with_the_model_stopped_and_no_tool_run(recorded):
    status, cases = run_suite(recorded[0], "tests.support.tau:converse")
    assert [case for case in cases if case["status"] != "pass"] == []
    assert (status, len(cases)) == (0, 240)


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        ("argument", {"unrecorded_call"}),
        ("dropped", {"call_not_made", "out_of_order", "unrecorded_call"}),
        ("extra", {"extra_call", "out_of_order", "call_not_made"}),
    ],
)
def test_one_changed_call_fails_each_run_that_has_tool_calls(recorded, change, codes):
    project, with_tools = recorded
    status, cases = run_suite(project, "changed:converse", CHANGE=change)
    failed = [case for case in cases if case["status"] == "fail"]
    assert status == 1
    assert {case["name"] for case in failed} == with_tools
    assert {case["findings"][0]["code"] for case in failed} <= codes


def test_no_customer_address_or_key_is_in_the_traces(recorded):
    text = "".join(path.read_text() for path in recorded[0].root.glob("suites/runs/*"))
    assert "@redacted.example" in text
    assert "@example.com" not in text
    assert "sk-tau" not in text
