"""Findings as the canary's parts raise and return them."""

from dejarun.codes import Code
from dejarun.results import Finding, Status


class Stopped(Exception):
    """A case cannot go on. Its finding says why."""

    def __init__(self, finding: Finding, status: Status = "fail") -> None:
        super().__init__(finding.code)
        self.finding = finding
        self.status = status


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


def no_verdict(status: Status, code: Code, message: str, remedy: str | None = None) -> Stopped:
    """The check could not be made, which says nothing about the third party."""
    return Stopped(notice(code, message, remedy), status)
