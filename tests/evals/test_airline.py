"""Real failed runs of tau-bench's airline agent, as cases at the turn of their wrong write."""

import json
from pathlib import Path

import pytest

from dejarun.config.specs.suites import EvalSuite
from dejarun.evals.cases import draft_case
from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import TraceFolder
from dejarun.trace.storage.marks import mark_file
from tests.support import SHARED, needs_shared
from tests.support.cli import Project
from tests.support.model import calls, chat_model

pytestmark = needs_shared
CASES = 20


def wrong_write(run, writes):
    """The place of its first write that the task does not ask for, and the write still due."""
    due = [
        (each["name"], each["kwargs"]) for each in run["expected_actions"] if each["name"] in writes
    ]
    for place, message in enumerate(run["messages"]):
        for call in message.get("tool_calls") or []:
            made = call["function"]["name"], json.loads(call["function"]["arguments"])
            if made in due:
                due.remove(made)
            elif made[0] in writes:
                return (place, due[0]) if due else None
    return None


def so_far(messages):
    """Tells the runs apart, whatever was redacted."""
    return len(messages), *(m["tool_call_id"] for m in messages if m["role"] == "tool")


@pytest.fixture
def failures():
    from tests.support import tau

    kinds = json.loads((SHARED / "data/trajectories/tool_kinds.json").read_text())["tau-airline"]
    writes = {name for name, kind in kinds.items() if kind == "write"} - {
        "transfer_to_human_agents"
    }
    failed = [run for run in tau.runs() if run["suite"] == "tau-airline" and not run["reward"]]
    found = [(run, *wrong) for run in failed if (wrong := wrong_write(run, writes))]
    return sorted(found, key=lambda each: len(each[0]["messages"]))[:CASES]


def record_and_mark(run, place, folder, model):
    from tests.support import tau

    path = Path(folder.location, f"{run['task_id']}-{run['trial']}.jsonl")
    tau.record(run, path, model.url)
    trace = read_trace(path)
    turn = sum(message["role"] == "assistant" for message in run["messages"][: place + 1])
    (wrong,) = (call for call in trace.calls if call.turn == turn and call.effect == "write")
    mark_file(str(path), "made a write that the task does not ask for", wrong.n)
    return path, turn


def answer_in(path, turn):
    """With the trace's stand-ins, since a live model is shown no customer's real name."""
    (asked,) = (c for c in read_trace(path).calls if c.turn == turn and c.effect == "model")
    return json.loads(asked.result["body"])["choices"][0]["message"]


def test_each_fails_on_the_recorded_answer_and_passes_on_the_expected_action(tmp_path, failures):
    from tests.support import tau

    project, folder = Project(tmp_path), TraceFolder(tmp_path / "traces")
    recorded, expected, cases = {}, {}, []
    with chat_model(tau.next_answer) as model:
        for run, place, (name, arguments) in failures:
            path, turn = record_and_mark(run, place, folder, model)
            recorded[so_far(run["messages"][:place])] = answer_in(path, turn)
            expected[so_far(run["messages"][:place])] = calls((name, arguments))
            case, _ = draft_case(read_trace(path), EvalSuite(kind="eval", agent="a:b"))
            assert case["from_turn"] == turn > 1
            case["expect"].append({"calls": {"tool": name, "args": {"arguments": arguments}}})
            cases.append(case | {"trace": str(path), "turns": 1})
    assert len(recorded) == CASES

    def evaluate(answers, **keys):
        with chat_model(lambda body: answers[so_far(body["messages"])]) as live:
            env = {"TAU_MODEL_URL": live.url, "TAU_BODY_RAN": str(tmp_path / "ran")}
            env["PYTHONPATH"] = str(Path(__file__).parents[2])
            suite = {"kind": "eval", "agent": "tests.support.tau:converse", "dry_run": True}
            project.write(
                "suites/air.yaml", suite | {"repeat": 1, "concurrency": 1, "env": env} | keys
            )
            (job,) = project.run("run", "--json").json()["jobs"]
        assert len(live.requests) == CASES
        return [
            (case["status"], *(f["code"] for f in case["findings"][:1])) for case in job["cases"]
        ]

    assert evaluate(recorded, cases=cases) == [("fail", "call_forbidden")] * CASES
    assert evaluate(expected, cases=cases) == [("pass",)] * CASES
    assert not (tmp_path / "ran").exists()
