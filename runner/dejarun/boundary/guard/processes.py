"""Processes started outside a live tool: blocked once a model has answered, reported before."""

import os
import re
import shlex
import subprocess  # noqa: F401  (it takes fork_exec as it is, before `prepare` wraps that)
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dejarun.boundary.core.run import Scope, current_scope
from dejarun.boundary.guard import effects
from dejarun.boundary.modes.guarded import is_live

_PROBES = ("platform", "ctypes.util", "uuid", "_osx_support", "_aix_support")
_STARTERS = ("subprocess", "os")
_SHELLS = ("sh", "bash", "dash", "zsh")
_SEPARATORS = ("|", "||", "&&", ";", "&")
_HARMLESS_REDIRECT = re.compile(r"\s\d?>(?:&\d|\s*/dev/null)(?=\s|$)")


def prepare() -> None:
    """multiprocessing spawns a process with no audit event."""
    if module := sys.modules.get("_posixsubprocess"):
        fork_exec = module.fork_exec

        def guarded(arguments: Any, *rest: Any) -> Any:
            if "resource_tracker" not in str(arguments):  # it only cleans up after the others
                starting(None, arguments)
            return fork_exec(arguments, *rest)

        module.fork_exec = guarded  # type: ignore[attr-defined]


def starting(executable: Any, arguments: Any, *rest: Any) -> None:
    scope = current_scope()
    if scope is None or _is_meant(scope) or _is_probe():
        return
    words = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments or []
    command = [os.fsdecode(word) for word in words]
    program = os.fsdecode(executable) if executable else "".join(command[:1])
    runs = effects.runs_of(scope)
    if not runs:
        name = _refused(program, command, ())
        effects.report(scope, name, f'"{name}" was started', _remedy(name))
    for run in runs:
        name = _refused(program, command, run.allow_commands)
        if name and run.model_has_answered:
            what = f'the agent tried to start "{name}" after the model had answered'
            with scope.run.lock:
                scope.run.on_blocked("process_blocked", what + effects.place(), _remedy(name))
        run.programs.append(name or _refused(program, command, ()))
        if name:
            what = f'"{name}" was started outside any tool{effects.place()}'
            run.notice(name, effects.unrecorded(what, _remedy(name)))


def shell(line: Any) -> None:
    starting("/bin/sh", ["/bin/sh", "-c", line])


def _fork() -> None:
    starting(sys.executable, [])


def _remedy(name: str) -> str:
    return (
        "Declare the function that starts it as a @dejarun.tool. "
        f'If it changes nothing, list "{name}" under allow_commands.'
    )


def _is_meant(scope: Scope) -> bool:
    """A model tool may run the whole tool loop, and its tools are not declared by that."""
    parent = scope.parent
    looping = parent and any(parent.n in run.tool_loops for run in effects.runs_of(scope))
    return is_live(scope) and not looping


def _is_probe() -> bool:
    callers = (name for name in map(effects.module_of, effects.frames()) if name not in _STARTERS)
    return next(callers, "") in _PROBES or effects.is_ours()


def _refused(program: str, command: Sequence[str], allowed: Sequence[str]) -> str:
    """The name of the first program that it would run and that is not allowed, if any."""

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
    """Of a shell's command line. Empty if the shell would do more than run them."""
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
    "os.fork": _fork,
    "os.forkpty": _fork,
}
