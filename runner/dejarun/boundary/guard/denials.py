"""Which policy holds for the running code, and how a denial is worded and reaches its run."""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from dejarun.boundary.core.run import Mode, current_scope, strays
from dejarun.boundary.guard.copies import Copies
from dejarun.boundary.guard.policy import Policy, Sandbox
from dejarun.boundary.modes.sealed import GuardedMode
from dejarun.common.results import Finding

DIRECT_EVALS = (
    "An agent that lives in a child process cannot be replayed. "
    'Test its model with an eval that has no "agent": see docs/direct-evals.md.'
)
_DECLARE = "Declare the code that does it as a @dejarun.tool, or its store with dejarun.memory."
_MOST_FINDINGS = 10
_LONGEST_MESSAGE = 8192


class Process:
    """What holds for this whole process, if it was started to run a suite's agent."""

    policy: Policy | None = None
    copies: Copies | None = None  # any other process makes its own when it needs them
    channel: int | None = None  # to the sandbox's supervisor, if the kernel confines it
    id = 0  # forked copies inherit the channel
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
    """Code that may not change the world."""

    mode: Mode
    is_live: bool  # it is part of a call that goes out for real, and so may use the network

    @property
    def runs(self) -> Sequence[GuardedMode]:
        """The runs that a denial fails. There are none during an import or a setup."""
        return self.mode.answers_to

    @property
    def policy(self) -> Policy:
        own = self.runs[0].policy if self.mode in self.runs else None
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


def of_write(path: str, where: str = "") -> Finding:
    remedy = f"{_DECLARE} Listing it under sandbox_paths lets every replay write it for real."
    message = f"the sandbox denied a write to {_shown(path)}{where}"
    return Finding("sandbox_denied", "breaking", message, remedy=remedy)


def of_connection(target: str, where: str = "") -> Finding:
    key = "sandbox_paths" if target.startswith("/") else "sandbox_hosts"
    remedy = (
        f"{_DECLARE} If a setup, an import or a native client needs it, "
        f'{key}: ["{target}"] lets them reach it for real.'
    )
    message = f"the sandbox denied a connection to {target}{where}"
    return Finding("sandbox_denied", "breaking", message, remedy=remedy)


def of_python_socket(target: str, where: str = "") -> Finding:
    message = f"the sandbox denied a connection to {target} outside any tool{where}"
    return Finding("network_blocked", "breaking", message, remedy=_DECLARE)


def of_process(name: str, where: str = "") -> Finding:
    remedy = (
        "Declare the function that starts it as a @dejarun.tool. If it has to run, and changes "
        f'nothing, list "{name}" under allow_commands. {DIRECT_EVALS}'
    )
    message = f'the sandbox denied the start of "{name}"{where}'
    return Finding("process_blocked", "breaking", message, remedy=remedy)


def of_signal(process: str, where: str = "") -> Finding:
    message = f"the sandbox denied a signal to process {process}{where}"
    return Finding("sandbox_denied", "breaking", message, remedy=_DECLARE)


def refuse(code: Held, finding: Finding) -> NoReturn:
    """Stop the running code. The finding is kept too, since the agent may swallow the error."""
    with code.mode.run.lock:
        code.mode.on_blocked(finding.code, finding.message, finding.remedy or "")
    if Process.policy and not code.runs:
        keep(finding)
    raise PermissionError(errno.EACCES, finding.describe())


def add(run: GuardedMode, findings: Sequence[Finding]) -> None:
    """Add denials to a run's findings.

    They come first, since what else went wrong is likely to follow from them.
    """
    new = [each for each in map(run.redacted, findings) if each not in run.findings]
    run.findings[:0] = new[: max(1, _MOST_FINDINGS - len(run.findings))]


def keep(*findings: Finding) -> None:
    kept = Process.between_runs
    kept[:] = [*(each for each in kept if each not in findings), *findings][-_MOST_FINDINGS:]


def from_kernel(error: BaseException | None = None) -> list[Finding]:
    """What the supervisor has denied since the last look. `error` is what came of it."""
    words = {"write": of_write, "connection": of_connection, "process": of_process}
    found = []
    with suppress(OSError):
        while Process.channel is not None and (said := os.read(Process.channel, _LONGEST_MESSAGE)):
            kind, _, subject = os.fsdecode(said).partition(" ")
            if kind == "database":
                Process.read_only = subject
            elif kind == "cache":  # programs do without one, so this is only a notice
                keep(of_write(subject))
            else:
                found.append(words.get(kind, of_signal)(subject))
    if error and Process.read_only and "readonly database" in str(error):
        found.append(of_write(Process.read_only))
    return list(dict.fromkeys(found))


def so_far() -> list[Finding]:
    return Process.between_runs[:]


def behind(error: BaseException, before: Sequence[Finding]) -> Finding | None:
    """The denial that an import or a setup failed on. `before` is `so_far()` from its start."""
    keep(*from_kernel(error))
    last = Process.between_runs[-1:]
    is_new = last and not any(each is last[0] for each in before)
    # These are faults in the code, even after a denial that was caught.
    is_own = isinstance(error, ModuleNotFoundError | SyntaxError | NameError | AttributeError)
    return last[0] if is_new and not is_own else None


def as_notices() -> list[Finding]:
    """The denials that an import or a setup has survived."""
    return [replace(each, severity="notice") for each in Process.between_runs]


def callers() -> Iterator[str]:
    """The names of the modules on the stack, from the code that has the effect outwards."""
    return (str(frame.f_globals.get("__name__")) for frame in _frames())


def is_called_by(*packages: str) -> bool:
    """Whether the code that has the effect is theirs, or the standard library's on their behalf."""
    for module in callers():
        if module.startswith(packages) and any(f"{module}.".startswith(f"{p}.") for p in packages):
            return True
        if not _is_standard(module):
            return False
    return False


def is_ours() -> bool:
    """Whether it is dejarun that has the effect, as when it writes a trace."""
    return is_called_by("dejarun.trace", "dejarun.common.files", "dejarun.boundary.modes")


def place() -> str:
    """The innermost file and line in the user's own code, in brackets, to end a message with."""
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
