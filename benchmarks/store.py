"""What a trial costs to store, and whether reads slow down as history grows.

Run: python benchmarks/store.py
"""

import json
import sqlite3
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from dejarun.common.results import CaseResult, JobResult, TrialResult
from dejarun.store import open_store

NOW = datetime(2026, 1, 1, tzinfo=UTC)
JOBS = [f"job-{number}" for number in range(100)]


def cpu_ms(work):
    started = time.process_time()
    work()
    return (time.process_time() - started) * 1000


def trials(folder):
    batch = [TrialResult(f"case-{n // 4}", n % 4, "pass", []) for n in range(1000)]
    with closing(sqlite3.connect(folder / "bare.db", isolation_level=None)) as bare:
        bare.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE t(a)")
        rows = [[json.dumps(msgspec.to_builtins(trial))] for trial in batch]
        floor = cpu_ms(lambda: [bare.execute("INSERT INTO t VALUES (?)", row) for row in rows])
    with open_store(folder / "trials.db") as store:
        run_id = store.start_run("nightly", "eval", NOW)
        ours = cpu_ms(lambda: [store.add_trials(run_id, trial) for trial in batch])
    print(f"a trial: {ours / 1000:.2f} ms, {ours / floor:.1f} times a bare INSERT")


def fill(path, days):
    """An hourly run of each job, written past the store for speed."""
    cases = [CaseResult(f"case-{number}", "pass", []) for number in range(3)]
    body = msgspec.json.encode(JobResult.of("job", "canary", cases)).decode()
    hours = (NOW - timedelta(hours=ago) for ago in range(days * 24, 0, -1))
    rows = ((job, f"{hour:%Y-%m-%d %H:%M:%S.%f}") for hour in hours for job in JOBS)
    open_store(path).close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany(
            "INSERT INTO runs (job, started, finished, kind, state, ad_hoc, status) "
            "VALUES (?1, ?2, ?2, 'canary', 'finished', 0, 'pass')",
            rows,
        )
        connection.execute("INSERT INTO results SELECT id, ? FROM runs", [body])


def reads(path, days):
    fill(path, days)
    month = NOW - timedelta(days=30)
    with open_store(path) as store:
        return {
            "latest result of each job": cpu_ms(lambda: store.latest(finished=True)),
            "30 days of statuses, all jobs": cpu_ms(
                lambda: [len(store.history(job, since=month, light=True)) for job in JOBS]
            ),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        trials(Path(name))
        small, large = reads(Path(name, "month.db"), 30), reads(Path(name, "year.db"), 365)
    for read, ms in large.items():
        print(f"{read}: {ms:.0f} ms with a year stored, {ms / small[read]:.1f} times with a month")
