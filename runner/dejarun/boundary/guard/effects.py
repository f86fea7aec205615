"""Whose effect the running code has, where in the user's code that is, and how it is reported."""

import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType

from dejarun.boundary.core.run import Scope
from dejarun.boundary.modes.guarded import GuardedRun
from dejarun.boundary.modes.sealed import BlockingRun
from dejarun.results import Finding

IN_A_TOOL = "Do it inside a @dejarun.tool, so that it is recorded and a replay leaves it out."

# What importing the agent did in a worker, by file, address or program. Each run reports it.
_at_import: dict[str, Finding] = {}


def runs_of(scope: Scope | None) -> Sequence[GuardedRun]:
    run = scope.run if scope else None
    if isinstance(run, BlockingRun):
        return run.notify
    return [run] if isinstance(run, GuardedRun) and run.holds_writes else []


def unrecorded(what: str, remedy: str = IN_A_TOOL) -> Finding:
    return Finding("unrecorded_effect", "notice", what, remedy=remedy)


def report(scope: Scope | None, subject: str, what: str, remedy: str = IN_A_TOOL) -> None:
    """An effect that has been let pass."""
    for run in runs_of(scope):
        run.notice(subject, unrecorded(f"{what} outside any tool{place()}", remedy))
    if is_import(scope):
        note_import(subject, unrecorded(f"{what} at import{place()}", remedy))


def is_import(scope: Scope | None) -> bool:
    """Whether a worker is importing code between runs. What `setup` does is meant."""
    between_runs = scope and isinstance(scope.run, BlockingRun) and not scope.run.notify
    return bool(between_runs) and "importlib._bootstrap" in map(module_of, frames())


def note_import(subject: str, finding: Finding) -> None:
    _at_import.setdefault(subject, finding)


def report_imports(run: GuardedRun) -> None:
    for subject, finding in list(_at_import.items()):
        if subject not in run.allow_commands:
            run.notice(subject, finding)


def frames() -> Iterator[FrameType]:
    """From the code that has the effect, outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not module_of(frame).startswith(__package__):
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def is_ours() -> bool:
    """Whether it is dejarun that has the effect, as when it writes a trace."""
    first = next((name for name in map(module_of, frames()) if not is_standard(name)), "")
    return first.startswith(("dejarun.trace", "dejarun.files", "dejarun.boundary.modes"))


def place(stack: Sequence[tuple[FrameType, int]] | None = None) -> str:
    """The innermost file and line in the user's own code, in brackets, to end a message with."""
    for frame, line in stack or ((each, each.f_lineno) for each in frames()):
        module, file = module_of(frame), frame.f_code.co_filename
        if not (is_standard(module) or module.startswith("dejarun.") or "-packages" in file):
            return "" if file.startswith("<") else f" ({shown(file)}:{line})"
    return ""


def shown(path: str) -> str:
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))
