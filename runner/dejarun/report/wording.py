"""Words that every form of the report shares."""

from datetime import date, datetime, tzinfo

from dejarun.kinds import Question
from dejarun.report.model import Problem, ProblemState
from dejarun.text import plural

SUBJECTS: dict[Question, str] = {"code": "our code", "model": "the model", "world": "the world"}
STATES: dict[ProblemState, str] = {
    "new": "New",
    "ongoing": "Still open",
    "transient": "Came and went",
    "resolved": "Resolved",
    "removed": "Removed",
}
VERSIONS = {
    "prompt": "prompt",
    "tool_schema": "tool schemas",
    "model": "requested model",
    "served_model": "served model",
}


def day(at: date) -> str:
    return f"{at.day} {at:%b}"


def moment(at: datetime, zone: tzinfo) -> str:
    local = at.astimezone(zone)
    return f"{day(local)} {local:%H:%M}"


def place(job: str, case: str | None) -> str:
    return job if case is None else f"{job} / {case}"


def listed(words: list[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def some(names: list[str], limit: int = 3) -> str:
    rest = [f"{len(names) - limit:,} more"] if len(names) > limit else []
    return listed([*names[:limit], *rest])


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "."


def span(problem: Problem, zone: tzinfo) -> str:
    since = moment(problem.since, zone)
    text = f"{since} to {moment(problem.until, zone)}" if problem.until else f"since {since}"
    if problem.state in ("new", "transient"):
        text += f", {plural(problem.failures, 'failed run')}"
    return text + (", acknowledged" if problem.acked else "")
