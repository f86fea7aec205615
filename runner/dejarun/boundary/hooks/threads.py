"""Threads and pools do not carry context variables, so these carry the run for them."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from dejarun.boundary.core.lanes import LANE
from dejarun.boundary.core.run import SCOPE, Scope, current_scope
from dejarun.boundary.hooks import install
from dejarun.boundary.hooks.policy import needs
from dejarun.boundary.modes.sealed import BlockingRun, notes_for

_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")


@needs("Thread.start", "Thread.run")
def patch_threading(module: Any) -> None:
    start = module.Thread.start

    @wraps(start)
    def start_in_run(thread: Any) -> None:
        if (scope := SCOPE.get()) is not None:
            scope.run.has_threads = True
            thread.run = partial(_run_thread, thread, scope, thread.run)
        start(thread)

    module.Thread.start = start_in_run


def _run_thread(thread: Any, scope: Scope, run: Callable[[], None]) -> None:
    del thread.run
    _in_scope(scope, run)


@needs("ThreadPoolExecutor.submit")
def patch_thread_pool(module: Any) -> None:
    _patch_submit(module.ThreadPoolExecutor, "submit", lambda pool: True)


@needs("ProcessPoolExecutor.submit")
def patch_process_pool(module: Any) -> None:
    _patch_submit(module.ProcessPoolExecutor, "submit", lambda pool: False)


@needs("ThreadPool", *(f"Pool.{name}" for name in _POOL_METHODS))
def patch_multiprocessing(module: Any) -> None:
    for name in _POOL_METHODS:
        _patch_submit(module.Pool, name, lambda pool: isinstance(pool, module.ThreadPool))


def _patch_submit(kind: type, name: str, uses_threads: Callable[[Any], bool]) -> None:
    submit = getattr(kind, name)

    @wraps(submit)
    def submit_in_run(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is None:
            return submit(pool, *args, **kwargs)
        scope.run.has_threads = True
        if uses_threads(pool) or scope.run.holds_writes:
            if uses_threads(pool):
                carry = partial(_in_scope, scope)
            else:
                carry = partial(_blocked, notes_for(scope.run))
            if args:
                args = (partial(carry, args[0]), *args[1:])
            elif "func" in kwargs:
                kwargs["func"] = partial(carry, kwargs["func"])
        # A thread that the pool starts now will serve other runs later.
        return _in_scope(None, submit, pool, *args, **kwargs)

    setattr(kind, name, submit_in_run)


def _in_scope(scope: Scope | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scope_token, lane_token = SCOPE.set(scope), LANE.set(None)
    try:
        return work(*args, **kwargs)
    finally:
        LANE.reset(lane_token)
        SCOPE.reset(scope_token)


def _blocked(notes: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    install()
    why = "a replay or dry run sent it to another process, which has no trace"
    return _in_scope(Scope(BlockingRun(why, notes=notes), in_agent=True), work, *args, **kwargs)
