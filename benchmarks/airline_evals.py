"""Evals on the 200 public airline runs: python -m benchmarks.airline_evals [NAME...]

The model is a loopback server that gives the messages of those runs.
"""

import json
import os
import random
import sys
import tempfile
from collections import Counter

import dejarun
from benchmarks.airline_agent import KINDS, converse, exchanges, runs
from dejarun.redaction.stand_ins import IN_TEXT
from dejarun.trace.reader import read_trace
from tests.support import REPO, tau
from tests.support.cli import Project
from tests.support.model import calls, chat_model, says

WRITES = {name for name, kind in KINDS.items() if kind == "write"} - {"transfer_to_human_agents"}
GOODBYE = says("Goodbye.")


class Airline(Project):
    """A deployment with a mock model. `answer(run, turn)` gives its messages."""

    def __init__(self, root, server):
        super().__init__(root)
        self.server, self.paths = server, {}
        os.environ |= {"TAU_MODEL_URL": server.url, "PYTHONPATH": str(REPO)}

    def record(self, keys):
        self.answer = as_recorded
        dejarun.configure(traces=self.root / "traces")
        for key in keys:
            before = set(self.root.glob("traces/*.jsonl"))
            converse(*key, tau.follow(runs()[key])[1])
            (self.paths[key],) = set(self.root.glob("traces/*.jsonl")) - before

    def reply(self, body):
        self.server.requests.clear()
        key = tuple(map(int, body["messages"][0]["content"].split()))
        return self.answer(runs()[key], sum(m["role"] == "assistant" for m in body["messages"]))

    def mark(self, label):
        """Each failed run for which `label` gives a row."""
        rows = []
        for key, path in self.paths.items():
            if not runs()[key]["reward"] and (row := label(runs()[key], trace := read_trace(path))):
                rows.append({"id": trace.header.id, "reason": "did not do the task", **row})
        self.write("labels.jsonl", "\n".join(map(json.dumps, rows)))
        marked = self.run("traces", "mark", "--from", "labels.jsonl")
        assert marked.status == 0, marked.text
        return len(rows)

    def evaluate(self, answer, **keys):
        suite = {"kind": "eval", "agent": "benchmarks.airline_agent:converse", "dry_run": True}
        self.write("suites/airline.yaml", suite | keys)
        self.answer = answer
        return self.run("run", "--json").json()["jobs"][0]


def as_recorded(run, turn):
    said = [message for message in run["messages"] if message["role"] == "assistant"]
    return said[turn] if turn < len(said) else GOODBYE


def sibling_of(run):
    return runs()[int(run["task_id"]), (run["trial"] + 1) % 4]


def writes_due(run):
    return [(a["name"], a["kwargs"]) for a in run["expected_actions"] if a["name"] in WRITES]


def wrong_write(run, trace):
    made = (call for call in trace.calls if call.name in WRITES)
    wrong = (c.n for c in made if (c.name, c.args["arguments"]) not in writes_due(run))
    return {"call": number} if (number := next(wrong, None)) else {}


def expected_writes(run):
    return [
        {"calls": {"tool": name, "args": {"arguments": args}}} for name, args in writes_due(run)
    ]


def dead_model(airline):
    """Three runs of a model that repeats its wrong write half the time, then one that is dead."""
    airline.record(runs())
    print(f"{airline.mark(wrong_write)} failures are marked at a call.")
    dice = random.Random(1)

    def usual(run, turn):
        message, due = as_recorded(run, turn), writes_due(run)
        asked = [c["function"] for c in message.get("tool_calls") or []]
        made = [(each["name"], json.loads(each["arguments"])) for each in asked]
        if any(each[0] in WRITES and each not in due for each in made) and dice.random() < 0.5:
            return calls(due[0]) if due else says("I cannot do that.")
        return message

    for name, answer in [("usual", usual)] * 3 + [("dead", lambda run, turn: GOODBYE)] * 2:
        job = airline.evaluate(answer, seed={})
        alerts = len(airline.run("alerts", "list", "--json").json()["alerts"])
        print(f"{name}: {job['summary']['trials']}, {alerts} alerts")
        print(*(f"  {f['code']}: {f['message']}\n" for f in job["findings"]), sep="", end="")


def expected_actions(airline):
    """A dead model, on failures that are labelled with their task's writes."""

    def label(run, trace):
        expect = expected_writes(run)
        return expect and {"expect": expect, **wrong_write(run, trace)}

    airline.record(runs())
    print(f"{airline.mark(label)} failures are of a task that needs a write.")
    seed = {"max_cases": 200, "reference": 0}
    cases = airline.evaluate(lambda run, turn: GOODBYE, seed=seed, repeat=1)["cases"]
    print(Counter((case["status"], case["findings"][0]["code"]) for case in cases))


def borrowing(airline):
    """The model makes only the calls of the task's next trial, whose own trace is held out."""

    def only_calls(run, turn):
        made = [each[:2] for each in exchanges(sibling_of(run)) if KINDS[each[0]] != "local"]
        return calls(made[turn]) if turn < len(made) else GOODBYE

    airline.record(runs())
    case = {"stubs": [{"tool": "hear_customer", "result": None}], "expect": [{"max_calls": 99}]}
    borrow = {"tools": [name for name in KINDS if KINDS[name] == "read"], "tag": "task"}
    counts = {"alone": Counter(), "borrowing": Counter()}
    for trial in range(4):
        held_out = [path for key, path in airline.paths.items() if key[1] == (trial + 1) % 4]
        for path in held_out:
            path.rename(airline.root / path.name)
        cases = [case | {"trace": str(p)} for key, p in airline.paths.items() if key[1] == trial]
        for name, keys in (("alone", {}), ("borrowing", {"borrow": borrow})):
            for each in airline.evaluate(only_calls, cases=cases, repeat=1, **keys)["cases"]:
                missed = any(finding["code"] == "left_recording" for finding in each["findings"])
                counts[name]["missed a read" if missed else "missed none"] += 1
        for path in held_out:
            (airline.root / path.name).rename(path)
    for trace in map(read_trace, airline.root.glob(".dejarun/trials/**/*.jsonl")):
        counts["borrowing"].update(_borrowed_answers(trace))
    print(counts)


def _borrowed_answers(trace):
    given = trace.input.arguments
    true = exchanges(sibling_of(runs()[given["task"], given["trial"]]))
    for call in (call for call in trace.calls if call.borrowed):
        result = next(each[2] for each in true if each[:2] == (call.name, call.args["arguments"]))
        parts = IN_TEXT.sub("\0", call.result).split("\0")
        yield "right answers" if all(part in result for part in parts) else "wrong answers"


def fakes(airline):
    """Whole conversations, with the task's next trial as the model."""
    airline.record(runs())
    cases = [
        {"trace": str(path), "expect": [{"max_calls": 99}, *expected_writes(runs()[key])]}
        for key, path in airline.paths.items()
    ]
    for keys in ({}, {"fakes": "benchmarks.airline_agent:Fakes"}):
        job = airline.evaluate(
            lambda run, turn: as_recorded(sibling_of(run), turn), cases=cases, repeat=1, **keys
        )
        print(keys, job["summary"]["trials"])


if __name__ == "__main__":
    for measure in (dead_model, expected_actions, borrowing, fakes):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            with (
                tempfile.TemporaryDirectory() as folder,
                chat_model(lambda body: airline.reply(body)) as model,
            ):
                print(f"== {measure.__name__}", flush=True)
                measure(airline := Airline(folder, model))
