"""Observed canaries on the public airline runs: false alarms, delay, and the cost of a busy day."""

import os
import random
import sys
import tempfile
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import msgspec
from msgspec.structs import replace

from benchmarks.measure import cpu_seconds, row
from dejarun.canary.observed.judging import SourceJudge, learned_from, sources_in
from dejarun.common.paths import parse_path, without
from dejarun.jobs import Runner
from dejarun.trace.events import Call, End, Header
from dejarun.trace.reader import parse_trace
from dejarun.trace.storage.folder import file_name
from tests.support import tau
from tests.support.cli import Project

SHUFFLES = 100
RUNS_A_DAY = 20
BUSY_DAY = 100_000
START = datetime(2026, 1, 1, tzinfo=UTC)


def trace_body(run):
    """The lines after the header. The conversation is there as padding, as in a real trace."""
    messages = run["messages"]
    names = [call["function"]["name"] for m in messages for call in m.get("tool_calls") or []]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    pairs = enumerate(zip(names, results, strict=False), 1)
    calls = [Call(n, "tool", name, "write", {}, result) for n, (name, result) in pairs]
    talk = [message["content"] for message in messages if message["role"] != "tool"]
    return b"".join(msgspec.json.encode(x) + b"\n" for x in [*calls, End("ok", len(calls), talk)])


def header(number, seconds_apart=60.0):
    return Header(2, f"{number:016x}", "answer", START + timedelta(seconds=number * seconds_apart))


def one_shuffle(traces, seed, delays):
    """Gives the number of false alarms. Each tool is learned on the day that it has enough."""
    order = random.Random(seed).sample(traces, len(traces))
    watched, history, alarms = {}, defaultdict(list), 0
    for number, sources in enumerate(order, 1):
        for tool, run in sources.items():
            stamp = replace(run.stamp, started=header(number).started)
            history[tool].insert(0, run._replace(stamp=stamp))
        for tool, runs in history.items() if number % RUNS_A_DAY == 0 else ():
            if tool in watched:
                alarms += any(SourceJudge(tool, watched[tool], runs[:50], []).findings())
            elif learned := learned_from(runs):
                watched[tool] = learned
    for tool, known in watched.items():
        later = [x for x in history[tool] if x.stamp.started > known.last_run.started][::-1][:20]
        for path in known.shape if len(later) >= 10 else ():
            if path != "$" and not path.endswith("]"):
                delays[delay(tool, known, later, path)] += 1
    return alarms


def delay(tool, known, later, path):
    """The number of runs that call the tool before the loss of this field fails the case."""
    runs = []
    for run in later:
        results = [x._replace(value=without(x.value, parse_path(path))) for x in run.results]
        runs.insert(0, run._replace(results=results))
        if len(runs) >= 3 and any(
            finding.path == path for finding, _ in SourceJudge(tool, known, runs, []).findings()
        ):
            return len(runs)
    return 99


def accuracy(bodies):
    traces = [
        sources_in(parse_trace(msgspec.json.encode(header(n)) + b"\n" + body, "airline"))
        for n, body in enumerate(bodies)
    ]
    delays = Counter()
    alarms = sum(one_shuffle(traces, seed, delays) for seed in range(SHUFFLES))
    row(f"Observed canary: false alarms in {SHUFFLES} shuffles", alarms, "0", not alarms)
    caught = sum(count for runs, count in delays.items() if runs <= 10)
    measured = f"{caught:,} of {delays.total():,}"
    row("Lost fields caught within ten runs", measured, "all", caught == delays.total())


def busy_day(bodies, folder):
    cases = [{"name": "results", "observe": {"agent": "answer"}}]
    files = {"config.yaml": "traces: {dir: traces}", "canaries/c.yaml": {"cases": cases}}
    project = Project(folder, files)
    os.mkdir(f"{folder}/traces")

    def write(numbers):
        for number in numbers:
            first = header(number, 86_400 / BUSY_DAY)
            with open(f"{folder}/traces/{file_name(first)}", "wb") as file:
                file.write(msgspec.json.encode(first) + b"\n" + bodies[number % len(bodies)])

    def run():
        assert runner.run("c").status == "pass"

    write(range(1000))
    assert project.run("canary", "record").status == 0
    write(range(1000, 1000 + BUSY_DAY))
    with Runner(project.load()) as runner:
        seconds = cpu_seconds(run)
    row(f"Observed canary: a day of {BUSY_DAY:,} traces", f"{seconds:.1f} s", "10 s", seconds < 10)


if __name__ == "__main__":
    airline = [trace_body(run) for run in tau.runs() if run["suite"] == "tau-airline"]
    if sys.argv[1:] != ["day"]:
        accuracy(airline)
    if sys.argv[1:] != ["accuracy"]:
        with tempfile.TemporaryDirectory() as scratch:
            busy_day(airline, scratch)
