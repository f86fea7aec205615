"""A history of 100 jobs, for as many days as asked."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from dejarun import config
from dejarun.common.results import CaseResult, EvalSummary, Finding, JobResult, TrialCounts
from dejarun.jobs import open_history
from dejarun.store.tables import to_json

NOW = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
# kind, jobs, minutes between runs, cases
FLEET = [("canary", 80, 15, 5), ("replay", 10, 360, 240), ("eval", 10, 1440, 30)]
ALWAYS_FAILING = {"canary-0", "canary-1", "canary-2", "canary-3"}
_SPECS = {
    "canary": "cases: [{url: 'http://127.0.0.1:9/'}]",
    "replay": "kind: replay\nagent: shop:answer\ncases: [{trace: a.jsonl}]",
    "eval": "kind: eval\nagent: shop:answer\ncases: [{trace: a.jsonl}]",
}
_ADD_RUNS = """
    WITH RECURSIVE past(minutes) AS (
        SELECT :oldest UNION ALL SELECT minutes - :every FROM past WHERE minutes - :every > :newest
    )
    INSERT INTO runs (job, kind, started, finished, state, ad_hoc, status)
    SELECT :job, :kind, at, at, 'finished', 0, :status
    FROM (SELECT datetime(:now, -minutes || ' minutes') || '.000000' AS at FROM past)
"""


def result_of(job: str, kind: str, count: int) -> JobResult:
    cases = [CaseResult(f"case-{n}", "pass", []) for n in range(count)]
    if job in ALWAYS_FAILING:
        cases[0] = CaseResult("case-0", "fail", [Finding("field_removed", "breaking", "gone")])
    summary = EvalSummary(TrialCounts(90), 1.0, (0.96, 1.0), [1.0], 9000, 900, None, 1.0, {})
    return JobResult.of(job, kind, cases, summary=summary if kind == "eval" else None)


def fill(root: Path, days: int) -> int:
    """Straight into SQLite: through the store, a year's rows would take an hour."""
    (root / "config.yaml").touch()
    open_history(config.load(root / "config.yaml")).close()
    with closing(sqlite3.connect(root / ".dejarun/dejarun.db")) as database, database:
        for kind, jobs, every, cases in FLEET:
            for job in (f"{kind}-{n}" for n in range(jobs)):
                file = root / ("canaries" if kind == "canary" else "suites") / f"{job}.yaml"
                file.parent.mkdir(exist_ok=True)
                file.write_text(f"schedule: every {every}m\n{_SPECS[kind]}\n")
                result = result_of(job, kind, cases)
                span = {"oldest": days * 1440, "newest": -1, "every": every, "now": f"{NOW:%F %T}"}
                database.execute(
                    _ADD_RUNS, {"job": job, "kind": kind, "status": result.status, **span}
                )
                database.execute(
                    "INSERT INTO results SELECT id, ? FROM runs WHERE job = ?",
                    (to_json(result), job),
                )
        return database.execute("SELECT count(*) FROM runs").fetchone()[0]
