"""The cost of one tool call, recorded and replayed, against a floor that does the least."""

import hashlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import dejarun
from benchmarks.measure import cpu_seconds_with_children, interleaved, ratio_row

CALLS = 1000
ROUNDS = 15
NOTE = "Leave the parcel with the neighbour at number twelve if nobody is at home today."


def orders(customer, addresses=0):
    """2 KB of JSON. Each customer has addresses of their own."""
    return [
        {
            "id": f"O-{customer}-{n}",
            "status": "shipped",
            "items": n + 1,
            "total": 19.99 + n,
            "gift": False,
            "contact": f"buyer{customer}.{n}@example.com"
            if n < addresses
            else "by post to the shop",
            "note": NOTE,
        }
        for n in range(10)
    ]


RESULTS = []


def look_up(customer: int, status: str = "any"):
    return RESULTS[customer]


search_orders = dejarun.tool(effect="read")(look_up)


def key_of(customer):
    arguments = {"tool": "look_up", "customer": customer, "status": "any"}
    return hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()


def floor_record(path, calls):
    with open(path, "wb", buffering=0) as file:
        for customer in range(calls):
            line = json.dumps({"key": key_of(customer), "result": look_up(customer)})
            file.write(line.encode() + b"\n")


def floor_replay(path, calls):
    with open(path, "rb") as file:
        answers = {event["key"]: event["result"] for event in map(json.loads, file)}
    for customer in range(calls):
        assert answers[key_of(customer)]


def record(path, calls):
    with dejarun.record(path):
        for customer in range(calls):
            search_orders(customer)


def replay(path, calls):
    with dejarun.replay(path):
        for customer in range(calls):
            assert search_orders(customer)


def per_call(folder, *works, rounds=ROUNDS):
    """Each work is (function, file name, number of calls)."""
    timings = interleaved([partial(do, folder / name, calls) for do, name, calls in works], rounds)
    return [seconds / calls for seconds, (_, _, calls) in zip(timings, works, strict=True)]


def against_the_floor(folder):
    recording = [(record, "ours", CALLS), (floor_record, "floor", CALLS)]
    RESULTS[:] = [orders(customer, addresses=5) for customer in range(CALLS)]
    ratio_row("Record a call with five addresses", *per_call(folder, *recording), "µs", 3)
    assert "example.com" not in (folder / "ours").read_text()
    RESULTS[:] = map(orders, range(CALLS))
    ratio_row("Record a call with a 2 KB result", *per_call(folder, *recording), "µs", 1.2)
    replaying = [(replay, "ours", CALLS), (floor_replay, "floor", CALLS)]
    ratio_row("Replay it, load included", *per_call(folder, *replaying), "µs", 1.2)


def long_runs(folder):
    RESULTS[:] = map(orders, range(10 * CALLS))
    others = [{"id": n, "tags": []} for n in range(100_000)]  # each full collection visits them
    for do in (record, replay):
        costs = per_call(folder, (do, "long", 10 * CALLS), (do, "short", CALLS), rounds=7)
        ratio_row(f"10,000 calls in a run against 1,000: {do.__name__}", *costs, "µs", 1.3)
    del others


def importing():
    def load(module):
        return partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)

    works = [load("dejarun"), load("httpx"), load("sys")]
    ours, theirs, empty = interleaved(works, ROUNDS, cpu_seconds_with_children)
    ratio_row("`import dejarun` against `import httpx`", ours - empty, theirs - empty, "ms", 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        against_the_floor(Path(temporary))
        long_runs(Path(temporary))
    importing()
