"""The guard's check on processes: only those under `allow_commands` start."""

import os
import re
import shlex
import subprocess  # noqa: F401  (it takes fork_exec as it is, before `prepare` wraps that)
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dejarun.boundary.guard import denials
from dejarun.boundary.guard.denials import Held
from dejarun.common.results import Finding

_PROBES = ("platform", "ctypes.util", "uuid", "_osx_support", "_aix_support")
_STARTERS = ("subprocess", "os")
_SHELLS = ("sh", "bash", "dash", "zsh")
_SEPARATORS = ("|", "||", "&&", ";", "&")
_HARMLESS_REDIRECT = re.compile(r"\s\d?>(?:&\d|\s*/dev/null)(?=\s|$)")


def prepare() -> None:
    """Guard the processes that multiprocessing spawns, which raise no audit event."""
    if module := sys.modules.get("_posixsubprocess"):
        fork_exec = module.fork_exec

        def guarded(arguments: Any, *rest: Any) -> Any:
            if "resource_tracker" in str(arguments):  # it only cleans up after the others
                denials.permit("process", os.path.basename(os.fsdecode(arguments[0])))
            else:
                starting(None, arguments)
            return fork_exec(arguments, *rest)

        module.fork_exec = guarded  # type: ignore[attr-defined]


def starting(executable: Any, arguments: Any, *rest: Any) -> None:
    words = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments or []
    command = [os.fsdecode(word) for word in words]
    program = os.fsdecode(executable) if executable else "".join(command[:1])
    if (code := denials.held()) and not _is_harmless(code):
        _check(code, program, command)
    denials.permit("process", os.path.basename(program))


def _check(code: Held, program: str, command: Sequence[str]) -> None:
    tape = code.mode.run.tape
    if tape and all(call.kind in ("value", "agent") for call in tape.trace.calls):
        name = _refused(program, command, ())
        message = f'the trace holds no call, so "{name}" would do the work again, for real'
        remedy = denials.DIRECT_EVALS
        denials.refuse(code, Finding("nothing_replayed", "breaking", message, remedy=remedy))
    for allowed in [run.sandbox.commands for run in code.runs] or [code.policy.commands]:
        if name := _refused(program, command, allowed):
            denials.refuse(code, denials.denial("process", name, denials.place()))


def shell(line: Any) -> None:
    starting("/bin/sh", ["/bin/sh", "-c", line])


def _is_harmless(code: Held) -> bool:
    """Whether the process being started can do no harm.

    The standard library's own probes are harmless. So is a pool's process, if the kernel confines
    it.
    """
    caller = next((name for name in denials.callers() if name not in _STARTERS), "")
    is_pool = caller.startswith("multiprocessing.")
    if code.policy.is_off and (is_pool or code.is_live or not code.runs):
        return True
    return caller in _PROBES or denials.is_ours() or (is_pool and bool(denials.Process.channel))


def _refused(program: str, command: Sequence[str], allowed: Sequence[str]) -> str:
    """The name of the first program in a command that is not allowed, or "" if all are."""

    def name_of(path: str) -> str:
        return "python" if path == sys.executable else os.path.basename(path)

    def is_allowed(path: str) -> bool:
        return any(each in allowed for each in (path, os.path.basename(path), name_of(path)))

    if is_allowed(program):
        return ""
    programs = [program]
    if os.path.basename(program) in _SHELLS and len(command) > 2 and command[1] == "-c":
        programs = _programs_in(command[2]) or programs
    return next((name_of(each) or "?" for each in programs if not is_allowed(each)), "")


def _programs_in(line: str) -> list[str]:
    """The programs of a shell's command line, or none if the shell would do more than run them."""
    line = _HARMLESS_REDIRECT.sub("", line.strip())
    if re.search(r"[`\n<>]|\$[({]", line):
        return []
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:
        return []
    if any(word and not word.strip("();|&") and word not in _SEPARATORS for word in words):
        return []
    firsts = [
        word for before, word in zip([";", *words], words, strict=False) if before in _SEPARATORS
    ]
    return [] if any("=" in word for word in firsts) else firsts


HANDLERS: dict[str, Callable[..., None]] = {
    "subprocess.Popen": starting,
    "os.exec": starting,
    "os.posix_spawn": starting,
    "os.spawn": lambda mode, path, arguments, env: starting(path, arguments),
    "os.startfile": lambda path, operation: starting(path, []),
    "os.system": shell,
    "os.fork": lambda: starting(sys.executable, []),
    "os.forkpty": lambda: starting(sys.executable, []),
}
