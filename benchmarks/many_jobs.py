"""A real daemon with 1,000 canary jobs, each due every minute. Linux only.

python -m benchmarks.many_jobs [--jobs 1000] [--minutes 3]
"""

import argparse
import tempfile
import time
from collections import Counter
from datetime import datetime

from tests.support.daemon import Carrier, Daemon, watching
from tests.support.http import serve


def measure(root, jobs, minutes):
    names = [f"carrier-{number}" for number in range(jobs)]
    with serve(Carrier()) as endpoints, serve(lambda request: {}) as hook:
        alerts = [{"type": "webhook", "url": hook.url}]
        project = watching(root, endpoints.url, names, "* * * * *", alerts=alerts)
        with Daemon(project) as daemon:
            daemon.sees("run_started")
            usage, end = [], time.monotonic() + minutes * 60 - 2
            while time.monotonic() < end:
                usage.append(daemon.usage())
                time.sleep(0.2)
            runs, health = daemon.events("run_finished"), daemon.get("/healthz").json()["status"]
    slowest = max(datetime.fromisoformat(run["time"]).second for run in runs)
    megabytes, threads, files = map(max, zip(*usage, strict=True))
    print(f"{Counter(run['status'] for run in runs)} of {jobs * minutes:,} runs that were due")
    print(f"The last ended {slowest} s into its minute. {len(hook.requests)} alerts; {health}")
    print(f"At most {megabytes:.0f} MB, {threads} threads and {files} open files")
    assert sum(run["status"] == "pass" for run in runs) == jobs * minutes
    assert not hook.requests


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--minutes", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(folder, options.jobs, options.minutes)
