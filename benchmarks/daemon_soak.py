"""Memory, threads and open files of a real daemon over many runs. Linux only.

python -m benchmarks.daemon_soak [--runs 10000] [--jobs 30]

Canaries run every second and break now and then, alerts are delivered, a canary's tool, a replay
suite and an eval run in workers, the configuration is reloaded, and the pages are read.
"""

import argparse
import signal
import tempfile
import time
from statistics import median

from tests.support.daemon import Carrier, Daemon, watching
from tests.support.http import serve
from tests.support.model import chat_model, says
from tests.support.runs import python

TOOL = """
import json, urllib.request, dejarun

@dejarun.tool(effect="read")
def stock():
    return {"left": 3}

@dejarun.agent
def answer(url):
    body = {"model": "m", "messages": [{"role": "user", "content": str(stock())}]}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""
RECORD = """
    import sys, dejarun, shop
    with dejarun.record("suites/stock.jsonl"):
        shop.answer(f"{sys.argv[1]}/v1/chat/completions")
"""
PARTS = 5
MOST_GROWTH = 1.05


def count_runs(daemon):
    return sum('"run_finished"' in line for line in daemon.lines[:])


def add_suites(project, model_url):
    assert python(RECORD, model_url, cwd=project.root).returncode == 0
    case = {"trace": "stock.jsonl", "expect": [{"says": "three"}]}
    for kind in ("replay", "eval"):
        suite = {"kind": kind, "agent": "shop:answer", "schedule": "every 10s", "cases": [case]}
        project.write(f"suites/{kind}.yaml", suite | {"concurrency": 1})


def sample(daemon, runs, carrier, names):
    """The usage seen during each part of the runs."""
    parts, step = [[] for _ in range(PARTS)], 0
    while (done := count_runs(daemon)) < runs or not parts[-1]:
        assert daemon.process.poll() is None, daemon.log[-4000:]
        parts[min(done * PARTS // runs, PARTS - 1)].append(daemon.usage())
        step += 1
        if step % 30 == 0:
            carrier.broken = {f"/{names[step // 30 % len(names)]}"}
            daemon.get("/metrics").raise_for_status()
            daemon.get("/").raise_for_status()
        if step % 100 == 0:
            daemon.process.send_signal(signal.SIGHUP)
        time.sleep(0.07)
    return parts


def run(root, runs, jobs):
    """For each part: median megabytes, and the fewest threads and files, which a leak lifts.

    Then the errors that the daemon logged.
    """
    carrier, names = Carrier(), [f"carrier-{number}" for number in range(jobs)]
    with (
        serve(carrier) as endpoints,
        serve(lambda request: {}) as hook,
        chat_model(lambda body: says("Three are left.")) as model,
    ):
        project = watching(
            root, endpoints.url, names, alerts=[{"type": "webhook", "url": hook.url}]
        )
        project.write("shop.py", TOOL)
        tool = {"schedule": "every 5s", "cases": [{"name": "stock", "tool": "shop:stock"}]}
        project.write("canaries/stock.yaml", tool)
        recorded = project.run("canary", "record", "stock")
        assert recorded.status == 0, recorded.text
        add_suites(project, model.url)
        with Daemon(project) as daemon:
            daemon.sees("run_finished")
            parts = sample(daemon, runs, carrier, names)
            for job in ("replay", "eval"):
                daemon.sees("run_finished", job=job, status="pass")
            assert daemon.stop() == 0
    errors = [line for line in daemon.lines if '"level": "error"' in line]
    columns = [list(zip(*part, strict=True)) for part in parts if part]
    return [(median(mb), min(threads), min(files)) for mb, threads, files in columns], errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        parts, errors = run(root, options.runs, options.jobs)
    print("    runs      MB  threads  files")
    for number, (memory, threads, files) in enumerate(parts, 1):
        print(f"{options.runs * number // PARTS:8} {memory:7.1f} {threads:8} {files:6}")
    assert not errors, "".join(errors[:10])
    warm, last = parts[1], parts[-1]
    assert last[0] <= warm[0] * MOST_GROWTH, "memory grew"
    assert last[1] <= warm[1] + 2 and last[2] <= warm[2] + 4, "threads or files leaked"


if __name__ == "__main__":
    main()
