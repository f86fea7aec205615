"""Every exception that dejarun raises.

DejarunError
├── Divergence      a replay did something that its trace does not hold
├── StaleTrace      a tool's schema changed since the trace was recorded
├── TraceError      a trace cannot be read, or is not whole
├── ConfigError     a file, option or decorator argument is wrong
├── StoreError      the history's database cannot be opened, read or written
├── BucketError     the object store that holds the traces cannot be used
└── RecordedError   stands in for a recorded exception whose class is not loaded
"""

from collections.abc import Sequence

from dejarun.common.results import Finding


class DejarunError(Exception):
    pass


class Divergence(DejarunError):
    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(list(findings))
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(finding.describe() for finding in self.findings)


class StaleTrace(DejarunError):
    pass


class TraceError(DejarunError):
    pass


class ConfigError(DejarunError):
    pass


class StoreError(DejarunError):
    pass


class BucketError(DejarunError):
    """An object store could not be used.

    It is not a TraceError, since callers pass over one bad trace and must not pass over an outage.
    """


class RecordedError(DejarunError):
    def __init__(self, message: str, type_name: str = "Exception") -> None:
        super().__init__(message)
        self.type_name = type_name


def raise_if_interrupted(error: BaseException) -> None:
    """Raise an error again if it is an interrupt meant for the agent, and not a fault of ours.

    A signal's handler may raise anything, as a time limit's does. A handler is recognised by its
    argument, which is the frame that it interrupted.
    """
    if not isinstance(error, Exception):
        raise error
    trace = error.__traceback__
    while trace and (inner := trace.tb_next):
        code = inner.tb_frame.f_code
        for value in map(inner.tb_frame.f_locals.get, code.co_varnames[: code.co_argcount + 1]):
            if any(each is trace.tb_frame for each in (value if type(value) is tuple else [value])):
                raise error
        trace = inner
