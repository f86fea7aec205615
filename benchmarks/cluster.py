"""How an eval scales with its workers, and the figures that size a cluster. Linux only.

python -m benchmarks.cluster [speedup] [trials] [traces]

It starts its own PostgreSQL, Redis and S3 server on loopback, as `make test-cluster` does, and
exits with 1 if the speed-up misses its target.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from dejarun.jobs import Runner
from dejarun.trace import storage
from tests.cluster.fleet import Fleet
from tests.cluster.hosts import run_host
from tests.support.model import says
from tests.support.s3 import S3, moto_server
from tests.support.servers import Postgres, Redis

TARGET = 3.5
MODEL_SECONDS = 0.2
SLOW_TRIALS, QUICK_TRIALS, TRACES = 400, 1000, 1000

RECORD = """
import json, resource, time
from dejarun.trace.storage.spool import finish

@dejarun.tool(effect="read")
def fetch(page: int) -> str:
    return f"Line {page} of a long and harmless answer. " * 52

@dejarun.agent
def browse() -> None:
    for page in range(10):
        fetch(page)

def cpu(whose):
    usage = resource.getrusage(whose)
    return usage.ru_utime + usage.ru_stime

began, before = time.monotonic(), cpu(resource.RUSAGE_SELF)
for _ in range(int(os.environ["RUNS"])):
    browse()
finish()
spent = cpu(resource.RUSAGE_SELF) - before, cpu(resource.RUSAGE_CHILDREN)
print(json.dumps([*spent, time.monotonic() - began], separators=",:"))
"""


@contextmanager
def cluster(root: Path):
    with (
        Postgres(durable=True) as postgres,
        Redis() as redis,
        closing(Fleet(root, database=postgres.url, broker=redis.url)) as fleet,
    ):
        yield fleet, postgres, redis


def speedup(root: Path) -> bool:
    """Of the whole command, with its start-up and that of each worker's process."""

    def slowly(body):
        time.sleep(MODEL_SECONDS)
        return says("hello")

    def seconds() -> float:
        began = time.monotonic()
        ran = fleet.run_process("run", "--json", timeout=900)
        assert ran.json()["jobs"][0]["summary"]["trials"]["pass"] == SLOW_TRIALS, ran.text
        return time.monotonic() - began

    with cluster(root) as (fleet, _, _):
        fleet.suite(repeat=1)
        fleet.workers(1)
        assert fleet.run("run").status == 0  # makes the tables, which would flatter the ratio
        fleet.suite(repeat=SLOW_TRIALS, concurrency=4)
        fleet.model.reply = slowly
        one = seconds()
        assert fleet.model.most_at_once == 1
        fleet.workers(3)
        four = seconds()
    met = one / four >= TARGET
    print(
        f"{SLOW_TRIALS} trials of a {MODEL_SECONDS * 1000:.0f} ms model: one worker {one:.1f} s, "
        f"four {four:.1f} s, {one / four:.2f} times as fast "
        f"(target {TARGET}: {'met' if met else 'MISSED'})"
    )
    return met


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(each for child in children for each in family(child))]


def cpu_of(pid: int) -> float:
    """With its descendants, living or ended."""
    try:
        stats = [Path(f"/proc/{each}/stat").read_text() for each in family(pid)]
    except (FileNotFoundError, ProcessLookupError):  # one ended, and now counts in its parent
        assert Path(f"/proc/{pid}").exists()
        return cpu_of(pid)
    ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def megabytes_of(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def trials(root: Path) -> bool:
    with cluster(root) as (fleet, postgres, redis):
        fleet.suite(repeat=QUICK_TRIALS, concurrency=4)
        (worker,) = fleet.workers(1, slots=4)
        pids = {"worker": worker, "PostgreSQL": postgres, "Redis": redis}
        pids = {name: each.process.pid for name, each in pids.items()}
        with Runner(fleet.load()) as runner:
            before = {name: cpu_of(pid) for name, pid in pids.items()}
            began, own = time.monotonic(), time.process_time()
            result = runner.run("live")
            seconds, own = time.monotonic() - began, time.process_time() - own
            spent = {name: cpu_of(pid) - before[name] for name, pid in pids.items()}
        assert result.summary.trials.passed == QUICK_TRIALS, result
        main, *children = map(megabytes_of, family(pids["worker"]))
        with sa.create_engine(postgres.url, poolclass=sa.NullPool).connect() as connection:
            stored = connection.scalar(sa.text("SELECT pg_total_relation_size('trials')"))
        peak = redis.client().info("memory")["used_memory_peak"]
    spent = {"job and mock model": own, **spent}
    costs = (f"{name} {cpu / QUICK_TRIALS * 1000:.1f} ms" for name, cpu in spent.items())
    print(f"{QUICK_TRIALS:,} trials of an instant model: {QUICK_TRIALS / seconds:.0f} a second")
    print(f"  CPU for one: {', '.join(costs)}")
    print(
        f"  PostgreSQL: {stored / QUICK_TRIALS:.0f} bytes each. Redis: {peak / 1e6:.1f} MB at most"
    )
    print(f"  a worker: {main:.0f} MB, and {sum(children) / 4:.0f} MB a slot")
    return True


def traces(root: Path) -> bool:
    with moto_server() as port:
        s3 = S3(port)
        os.environ.update(s3.env, DEJARUN_TRACES=s3.url, DEJARUN_SPOOL=str(root / "spool"))
        (figures,), _ = run_host(RECORD, RUNS=TRACES, DEJARUN_FLUSH_SECONDS=110)
        recorder, uploader, seconds = (each / TRACES for each in json.loads(figures))
        puts = [request for request in s3.requests if request.method == "PUT"]
        s3.requests.clear()
        folder = storage.open(s3.url)
        folder.check()
        before = time.process_time()
        assert len(folder.list()) == TRACES
        listing = (time.process_time() - before) / TRACES
        s3.stop()
    size = sum(len(request.body) for request in puts) / TRACES
    print(f"{TRACES:,} runs of ten 2 KB calls: {1 / seconds:.0f} uploaded a second")
    print(f"  one run: {size / 1000:.0f} KB in {len(puts) / TRACES:.1f} PUTs")
    print(
        f"  CPU for one: recorder {recorder * 1000:.1f} ms, uploader {uploader * 1000:.1f} ms, "
        f"listing {listing * 1000:.2f} ms"
    )
    return True


def main(names: list[str]) -> int:
    parts = {part.__name__: part for part in (speedup, trials, traces)}
    if set(names) - set(parts):
        sys.exit(__doc__)
    met = []
    for name in names or parts:
        with tempfile.TemporaryDirectory() as folder:
            met.append(parts[name](Path(folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
