"""The runs of an eval that its drift is judged on."""

from msgspec import Struct

from dejarun import drift
from dejarun.context import JobContext
from dejarun.evals.history import changes
from dejarun.results import CaseResult


class PastRun(Struct):
    """One run of an eval, as far as its history needs it."""

    id: int
    date: str
    cases: list[CaseResult]
    versions: dict[str, str]


def past_runs(job: str, context: JobContext) -> list[PastRun]:
    """Oldest first."""
    return [
        PastRun(
            run.id,
            f"{run.started.astimezone(context.deployment.zone):%Y-%m-%d}",
            run.result.cases,
            run.result.summary.versions if run.result.summary else {},
        )
        for run in reversed(context.store.history(job, limit=drift.HISTORY, finished=True))
        if run.result and run.result.cases
    ]


def onset(runs: list[PastRun], verdict: drift.DriftVerdict) -> int:
    return next(index for index, run in enumerate(runs) if run.id >= (verdict.since or 0))


def since(runs: list[PastRun], verdict: drift.DriftVerdict) -> str:
    """To end a message with. A p this small may have been rounded to nothing."""
    p = "p < 1e-12" if (verdict.p or 0) < 1e-12 else f"p = {verdict.p:.1g}"
    return f"since about {runs[onset(runs, verdict)].date} ({p})"


def is_sharp(verdict: drift.DriftVerdict) -> bool:
    """A sharp drop is dated closely. A small one may be older than it looks."""
    return abs((verdict.before or 0) - (verdict.after or 0)) >= 0.3


def explain(runs: list[PastRun], first: int, last_id: int) -> tuple[str | None, str]:
    """The cause and its account, from what changed in the runs from index `first` on."""
    around = runs[max(first - 1, 0) :]
    return changes.explain([(run.date, run.versions) for run in around if run.id <= last_id])


def case_name(key: str) -> str:
    """A case's history is kept under "name#digest"."""
    return key.rpartition("#")[0]


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def first_lines(lines: list[str]) -> list[str]:
    return lines[:10] + [f"and {len(lines) - 10} more"] * (len(lines) > 10)
