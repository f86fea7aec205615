"""Listing and seeding from 100,000 traces, the report on a year, and the idle daemon."""

import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import dejarun
from benchmarks import long_history
from benchmarks.measure import cpu_seconds, row
from dejarun import config
from dejarun.evals.seeding import seed
from dejarun.jobs import open_history
from dejarun.report import write_report
from dejarun.trace import storage
from tests.support.cli import Project
from tests.support.daemon import SETTINGS, Daemon

TRACES = 100_000
IDLE_SECONDS = 10


@dejarun.tool(effect="read")
def search_orders(customer: int):
    return [{"id": f"O-{customer}", "status": "shipped"}]


@dejarun.agent
def answer(customer: int):
    search_orders(customer)
    if customer % 20 == 0:
        dejarun.fail(f"wrong {'abcdefghijklmnopqrstuvwxyz'[customer % 26]} for {customer}")


def add_traces(folder, count):
    dejarun.configure(traces=folder)
    for customer in range(count):
        answer(customer)


def list_traces(project):
    ran = project.run("traces", "list", "--limit", 0)
    assert (ran.status, ran.out.count("answer") >= TRACES // 10) == (0, True), ran.err


def search_traces(project):
    ran = project.run("traces", "list", "--search", "wrong for 9980", "--json")
    assert ran.json()["traces"], ran.text


def seed_cases(project):
    since = datetime.now(UTC) - timedelta(days=30)
    folder = storage.open(project.root / "traces")
    assert seed(folder, "answer", since=since, limit=50, pinned=(), covered=()).chosen


def report(project):
    deployment = config.load(project.config)
    with open_history(deployment) as store:
        write_report(deployment, store, long_history.NOW + timedelta(minutes=1))


def deployment_with(root, share):
    project = Project(root)
    add_traces(root / "traces", int(TRACES * share))
    long_history.fill(root, int(365 * share))
    return project


def idle_megabytes(project):
    for job in project.root.glob("*/*.yaml"):  # so that none runs now
        job.write_text("schedule: every 3650d\n" + job.read_text().partition("\n")[2])
    project.write("config.yaml", SETTINGS | {"report": {"schedule": "every 1m"}})
    with Daemon(project) as daemon:
        daemon.sees("pruned")
        daemon.sees("report_written")
        assert daemon.get("/").status_code == 200
        time.sleep(IDLE_SECONDS)
        return daemon.usage()[0]


def main(root):
    small, large = deployment_with(root / "small", 0.1), deployment_with(root / "large", 1)
    for name, work in {
        "`traces list`, printing 100,000 traces": list_traces,
        "`traces list --search` in them": search_traces,
        "Seeding from them (5% failed)": seed_cases,
        "The report on a year of results for 100 jobs": report,
    }.items():
        work(small), work(large)  # imports, and the first read of a file, which stamps it
        tenth, whole = cpu_seconds(partial(work, small)), cpu_seconds(partial(work, large))
        measured = f"{whole:.1f} s; {whole / tenth:.1f}x the time for a tenth"
        row(name, measured, "linear, seconds", whole < 12 * tenth and whole < 30)
    megabytes = idle_megabytes(large)
    row(
        "The idle daemon, after that report and a prune",
        f"{megabytes:.0f} MB",
        "under 150 MB",
        megabytes < 150,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
