"""1,000 canary cases on loopback, against bare httpx fetching and parsing the same.

Run from the repository's root: python -m benchmarks.canary
"""

import statistics
import subprocess
import sys
import tempfile
import time

import httpx

from dejarun.jobs import Runner
from tests.support.cli import Project
from tests.support.http import serve

CASES = 1000
ROUNDS = 7
TARGET = 1.5
LEG = {"mode": "road", "km": 12, "from": "Lyon", "to": "Paris", "note": None, "at": "2027-01-01"}
PARCEL = {"id": "P-1", "eta": "2027-01-01", "currency": "EUR", "weight": 1.5, "legs": [LEG] * 20}


def carrier():
    """In a process of its own, so that its CPU time is not counted."""

    def answer(request):
        return "User-agent: *\nDisallow: /admin" if request.path == "/robots.txt" else PARCEL

    with serve(answer) as server:
        print(server.url, flush=True)
        sys.stdin.read()


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(origin, folder):
    urls = [f"{origin}/parcels/{n}" for n in range(CASES)]
    cases = [{"name": f"parcel-{n}", "url": url} for n, url in enumerate(urls)]
    project = Project(folder, {"canaries/carrier.yaml": {"cases": cases}})
    assert project.run("canary", "record", "--samples", "1").status == 0

    def bare():
        for url in urls:
            client.get(url).json()

    def canaries():
        assert runner.run("carrier").status == "pass"

    with Runner(project.load()) as runner, httpx.Client() as client:
        return [(cpu_seconds(bare), cpu_seconds(canaries)) for _ in range(ROUNDS)]


def main():
    command = [sys.executable, "-m", "benchmarks.canary", "carrier"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server, tempfile.TemporaryDirectory() as folder:
        rounds = measure(server.stdout.readline().strip(), folder)
    ratios = sorted(ours / bare for bare, ours in rounds)
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{CASES:,} canary cases: {ours:.2f} s of CPU, bare httpx {bare:.2f} s; ratio "
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), target {TARGET}"
    )


if __name__ == "__main__":
    carrier() if sys.argv[1:] == ["carrier"] else main()
