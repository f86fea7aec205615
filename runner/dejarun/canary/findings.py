"""Findings as the canary's parts raise and return them."""

from typing import NamedTuple

from dejarun.codes import Code
from dejarun.results import Finding, Status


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
