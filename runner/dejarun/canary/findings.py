"""Helpers that build a canary's findings and errors, and the limits on a response."""

from datetime import timedelta
from typing import Any, NamedTuple

from dejarun.common.codes import Code
from dejarun.common.durations import format_duration
from dejarun.common.paths import JsonPath, parse_path
from dejarun.common.results import Finding, Status

MAX_BYTES = 10 * 1024 * 1024
MAX_DEPTH = 100


class Verdict(NamedTuple):
    """Why a case ended early, and the status that this gives it."""

    finding: Finding
    status: Status


class CaseAborted(Exception):
    """Raised when a case cannot go on. Its finding says why."""

    def __init__(self, finding: Finding, status: Status = "fail") -> None:
        super().__init__(finding.code)
        self.finding = finding
        self.status = status
        self.verdict = Verdict(finding, status)


def breaking(code: Code, message: str, remedy: str | None = None, **more: Any) -> Finding:
    return Finding(code, "breaking", message, remedy=remedy, **more)


def notice(code: Code, message: str, remedy: str | None = None, **more: Any) -> Finding:
    return Finding(code, "notice", message, remedy=remedy, **more)


def path_of(finding: Finding) -> JsonPath:
    return parse_path(finding.path or "$")


def failure(code: Code, message: str, remedy: str | None = None) -> CaseAborted:
    """Build the error for a case whose third party failed, leaving nothing to compare."""
    return CaseAborted(breaking(code, message, remedy))


def no_verdict(status: Status, code: Code, message: str, remedy: str | None = None) -> CaseAborted:
    """Build the error for a case that could not be checked, through no fault of the third party."""
    return CaseAborted(notice(code, message, remedy), status)


def interrupted() -> CaseAborted:
    return no_verdict("inconclusive", "interrupted", "the job was stopped before this case ran")


def timed_out(who: str, seconds: float) -> CaseAborted:
    message = f"{who} did not finish within {format_duration(timedelta(seconds=seconds))}"
    return failure("timeout", message, "If it is only slow, raise the case's timeout.")


def too_large() -> CaseAborted:
    message = f"the response is over the limit of {MAX_BYTES // 2**20} MiB, decompressed"
    remedy = "Ask for less, such as one page of results, or use method: HEAD."
    return failure("response_too_large", message, remedy)


def too_deep(limit: int = MAX_DEPTH) -> CaseAborted:
    message = f"the response is nested over the limit of {limit:,} levels"
    return failure("response_too_deep", message, "Watch a simpler response.")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if type(item) in (dict, list)]
        if not level:
            return
        level = [x for item in level for x in (item.values() if type(item) is dict else item)]
    raise too_deep()
