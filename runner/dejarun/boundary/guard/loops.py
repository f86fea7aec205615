"""Event loops that open sockets and start processes from C, as uvloop does."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.guard import denials, effects, processes, sandbox
from dejarun.boundary.modes.guarded import GuardedRun, is_live

_REMEDY = 'Use asyncio\'s own loop in replays and evals, or set "sandbox: true".'


def check_running(run: GuardedRun) -> None:
    if asyncio := sys.modules.get("asyncio"):
        _check(asyncio._get_running_loop(), [run])


def _starting_or_ending() -> None:
    """A loop sets its generator hooks as it starts, and they are still set as it ends."""
    scope = current_scope()
    loop = getattr(sys.get_asyncgen_hooks().firstiter, "__self__", None)
    _check(loop, [] if is_live(scope) else effects.runs_of(scope))


def _check(loop: Any, runs: Sequence[GuardedRun]) -> None:
    if kind := getattr(sys.modules.get("uvloop"), "Loop", None):
        _patch_uvloop(kind)
    # Any other runner, such as Trio's, uses Python's sockets.
    if hasattr(loop, "create_connection") and not hasattr(loop, "_make_socket_transport"):
        name = type(loop).__module__.partition(".")[0]
        what = f"the agent runs on {name}, whose connections the guard cannot see"
        for run in [] if sandbox.is_offline() else runs:
            run.notice(name, effects.unrecorded(what + effects.place(), _REMEDY))


@cache
def _patch_uvloop(kind: Any) -> None:
    run, run_shell, connect = kind.subprocess_exec, kind.subprocess_shell, kind.create_connection

    async def subprocess_exec(loop: Any, factory: Any, /, *command: Any, **options: Any) -> Any:
        processes.starting(options.get("executable"), command)
        return await run(loop, factory, *command, **options)

    async def subprocess_shell(loop: Any, factory: Any, cmd: Any, **options: Any) -> Any:
        processes.shell(cmd)
        return await run_shell(loop, factory, cmd, **options)

    async def create_connection(
        loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **options: Any
    ) -> Any:
        scope, address = current_scope(), (host, port)
        if host and sandbox.forbids_address(address):
            if not is_live(scope):
                denials.of_connection(scope, f"{host}:{port}")
            else:  # only Python's own sockets have a way out of the sandbox
                import asyncio
                import socket

                options["sock"] = await asyncio.to_thread(socket.create_connection, address)
                if options.get("ssl"):
                    options["server_hostname"] = options.get("server_hostname") or host
                host = port = None
        return await connect(loop, protocol_factory, host, port, **options)

    kind.subprocess_exec, kind.subprocess_shell = subprocess_exec, subprocess_shell
    kind.create_connection = create_connection


# The event has the first name in Python's source, and the second in its documentation.
HANDLERS: dict[str, Callable[..., None]] = {
    "sys.set_asyncgen_hook_firstiter": _starting_or_ending,
    "sys.set_asyncgen_hooks_firstiter": _starting_or_ending,
}
