"""Time work beside its baseline, and print one table row for each figure."""

import gc
import resource
import subprocess
import sys
import time
from contextlib import contextmanager


def cpu_seconds(work):
    gc.collect()
    started = time.process_time()
    work()
    return time.process_time() - started


def cpu_seconds_with_children(work):
    """Counts the child processes that end, and are waited for, during the work."""

    def used():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    started = used()
    work()
    return used() - started


def wall_seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleaved(works, rounds, clock=cpu_seconds):
    """The timings of the round in which the first work's ratio to the second is the median.

    A shared machine changes speed from second to second, so only neighbours are compared.
    """
    timings = [[clock(work) for work in works] for _ in range(rounds)]
    return sorted(timings, key=lambda seconds: seconds[0] / seconds[1])[rounds // 2]


def row(work, measured, target, met):
    """A missed target goes to standard error, so that the output can go into the docs as it is."""
    print(f"| {work} | {measured} |", flush=True)
    if not met:
        print(f"  That misses its target: {target}", file=sys.stderr, flush=True)


def ratio_row(work, ours, baseline, unit, most):
    scale = {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
    figures = f"{ours * scale:,.3g} {unit} against {baseline * scale:,.3g} {unit}"
    row(work, f"{ours / baseline:.2f}x ({figures})", f"at most {most}x", ours / baseline <= most)


@contextmanager
def server_process(module):
    """The URL from `python -m MODULE serve`, whose CPU time is thus not counted."""
    command = [sys.executable, "-m", module, "serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield it.stdout.readline().strip()


def serve_until_input_ends(server):
    with server as running:
        print(running.url, flush=True)
        sys.stdin.read()
