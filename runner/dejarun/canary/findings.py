"""Findings as the canary's parts raise and return them, and the limits on a response."""

from typing import Any, NamedTuple

from dejarun.common.codes import Code
from dejarun.common.results import Finding, Status

MAX_BYTES = 10 * 1024 * 1024
MAX_DEPTH = 100


class Verdict(NamedTuple):
    """Why a case ended early, and the status that this gives it."""

    finding: Finding
    status: Status


class CaseAborted(Exception):
    """A case cannot go on. Its finding says why."""

    def __init__(self, finding: Finding, status: Status = "fail") -> None:
        super().__init__(finding.code)
        self.finding = finding
        self.status = status
        self.verdict = Verdict(finding, status)


def breaking(
    code: Code,
    message: str,
    remedy: str | None = None,
    *,
    path: str | None = None,
    detail: str | None = None,
) -> Finding:
    return Finding(code, "breaking", message, path=path, detail=detail, remedy=remedy)


def notice(
    code: Code, message: str, remedy: str | None = None, *, path: str | None = None
) -> Finding:
    return Finding(code, "notice", message, path=path, remedy=remedy)


def failure(code: Code, message: str, remedy: str | None = None) -> CaseAborted:
    """The third party failed so that there is nothing to compare."""
    return CaseAborted(breaking(code, message, remedy))


def no_verdict(status: Status, code: Code, message: str, remedy: str | None = None) -> CaseAborted:
    """The check could not be made, which says nothing about the third party."""
    return CaseAborted(notice(code, message, remedy), status)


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
