"""Finds the policy for the running code, and reports what it denies to the run."""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import NamedTuple, NoReturn

from dejarun.boundary.core.run import Mode, current_scope, strays
from dejarun.boundary.guard.policy import Policy, Sandbox
from dejarun.boundary.modes.sealed import GuardedMode
from dejarun.common.codes import Code
from dejarun.common.results import Finding

DIRECT_EVALS = (
    "An agent that lives in a child process cannot be replayed. "
    'Test its model with an eval that has no "agent": see docs/direct-evals.md.'
)
_DECLARE = "Declare the code that does it as a @dejarun.tool, or its store with dejarun.memory."
_ADMIT = _DECLARE + ' If a setup, an import or a native client needs it, {key}: ["{subject}"] '
# Each kind of denial: its code, what was denied, and the remedy.
_KINDS: dict[str, tuple[Code, str, str]] = {
    "write": (
        "sandbox_denied",
        "a write to {}",
        _DECLARE + " Listing it under sandbox_paths lets every replay write it for real.",
    ),
    "connection": ("sandbox_denied", "a connection to {}", _ADMIT + "lets them reach it for real."),
    "python_socket": ("network_blocked", "a connection to {} outside any tool", _DECLARE),
    "process": (
        "process_blocked",
        'the start of "{}"',
        "Declare the function that starts it as a @dejarun.tool. If it has to run, and changes "
        'nothing, list "{subject}" under allow_commands. ' + DIRECT_EVALS,
    ),
    "signal": ("sandbox_denied", "a signal to process {}", _DECLARE),
}
_MOST_FINDINGS = 10
_LONGEST_MESSAGE = 8192


class Process:
    """The guard's process-wide state, in a worker that runs a suite's agent."""

    policy: Policy | None = None
    channel: int | None = None  # to the sandbox's supervisor, if the kernel confines it
    id = 0  # to tell it from its forked copies, which inherit the channel
    between_runs: list[Finding] = []  # what an import or a setup was denied
    read_only: str | None = None  # the last SQLite database that could be opened only to read


def local_policy(sandbox: Sandbox) -> Policy:
    """The policy in a process of the user's own, which shares the system's temporary folder."""
    import tempfile

    temporary, projects = ["/tmp", tempfile.tempdir or "/tmp"], sys.path[:1]
    with suppress(OSError):
        projects.append(os.getcwd())
    return Policy(sandbox, temporary, projects)


class Held(NamedTuple):
    """The restrictions on running code that may not cause side effects."""

    mode: Mode
    is_live: bool  # it is part of a call that goes out for real, and so may use the network

    @property
    def runs(self) -> Sequence[GuardedMode]:
        """The runs that a denial fails. There are none during an import or a setup."""
        return self.mode.answers_to

    @property
    def policy(self) -> Policy:
        own = self.runs[0].policy if len(self.runs) == 1 else None
        return Process.policy or own or local_policy(Sandbox())


def held() -> Held | None:
    """The restrictions on the running code, or None if there are none.

    Real work has none, such as a recording or a dry run's read.
    """
    scope = current_scope()
    if scope is None or scope.run.may.write:
        return None
    mode, call = scope.run.mode, scope.parent
    is_live, is_read = bool(call and call.is_live), bool(call and call.effect != "model")
    if mode.is_carrier:
        mode, is_live, is_read = strays[-1].run.mode if strays else mode, True, True
    if is_live and is_read and mode.run.may.go_live:
        return None
    # A setup's reads are live too, but in a worker their hosts have to be listed.
    return Held(mode, is_live and bool(mode.answers_to or not Process.policy))


def permit(kind: str, subject: object) -> None:
    """Tell the sandbox that the guard lets the next such system call go ahead."""
    if Process.channel is not None and (kind != "connection" or os.getpid() == Process.id):
        with suppress(OSError):
            os.write(Process.channel, os.fsencode(f"{kind} {subject}"))


def denial(kind: str, subject: str, where: str = "") -> Finding:
    code, what, remedy = _KINDS[kind]
    what = what.format(_shown(subject) if kind == "write" else subject)
    key = "sandbox_paths" if subject.startswith("/") else "sandbox_hosts"
    remedy = remedy.format(key=key, subject=subject)
    return Finding(code, "breaking", f"the sandbox denied {what}{where}", remedy=remedy)


def refuse(code: Held, finding: Finding) -> NoReturn:
    """Stop the running code. The finding is kept too, since the agent may swallow the error."""
    with code.mode.run.lock:
        code.mode.on_blocked(finding.code, finding.message, finding.remedy or "")
    if Process.policy and not code.runs:
        keep(finding)
    raise PermissionError(errno.EACCES, finding.describe())


def add(run: GuardedMode, findings: Sequence[Finding]) -> None:
    """Put denials first in a run's findings, since its other faults often follow from them."""
    new = [each for each in map(run.redacted, findings) if each not in run.findings]
    run.findings[:0] = new[: max(1, _MOST_FINDINGS - len(run.findings))]


def keep(*findings: Finding) -> None:
    """Keep what an import or a setup was denied, with the newest last."""
    kept = Process.between_runs
    kept[:] = [*(each for each in kept if each not in findings), *findings][-_MOST_FINDINGS:]


def from_kernel(error: BaseException | None = None) -> list[Finding]:
    """Collect the sandbox's denials since the last call. `error` is what the code raised."""
    found = []
    with suppress(OSError):
        while Process.channel is not None and (said := os.read(Process.channel, _LONGEST_MESSAGE)):
            kind, _, subject = os.fsdecode(said).partition(" ")
            if kind == "database":
                Process.read_only = subject
            elif kind == "cache":  # programs do without one, so this is only a notice
                keep(denial("write", subject))
            else:
                found.append(denial(kind, subject))
    if error and Process.read_only and "readonly database" in str(error):
        found.append(denial("write", Process.read_only))
    return list(dict.fromkeys(found))


def callers() -> Iterator[str]:
    """Yield the names of the modules on the stack, innermost first."""
    return (str(frame.f_globals.get("__name__")) for frame in _frames())


def is_called_by(*packages: str) -> bool:
    """Whether the effect comes from one of these packages, directly or through the stdlib."""
    for module in callers():
        if any(f"{module}.".startswith(f"{package}.") for package in packages):
            return True
        if not _is_standard(module):
            return False
    return False


def is_ours() -> bool:
    """Whether dejarun itself causes the effect, as when it writes a trace."""
    return is_called_by("dejarun.trace", "dejarun.common.files", "dejarun.boundary.modes")


def place() -> str:
    """Return the innermost file and line of the user's code, in brackets, for a message."""
    for frame in _frames():
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if not (_is_standard(module) or module.startswith("dejarun.") or "-packages" in file):
            return "" if file.startswith("<") else f" ({_shown(file)}:{frame.f_lineno})"
    return ""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__package__") not in (__package__, "dejarun.boundary.hooks"):
            yield frame
        frame = frame.f_back


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _shown(path: str) -> str:
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path
