"""Hooks that pass a run on to the threads, pools and greenlets that it starts.

Queues are watched too, to detect a worker that serves several runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial, wraps
from types import MethodType
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.core.lanes import LANE, WORKER, Worker
from dejarun.boundary.core.patching import replace_everywhere
from dejarun.boundary.core.run import ROUTE, SCOPE, Route, current_scope
from dejarun.boundary.hooks import install
from dejarun.boundary.hooks.policy import needs
from dejarun.boundary.modes.record import BlockingMode, notes_for
from dejarun.boundary.modes.shared import Channel, note_get, note_put

_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")


@needs("Thread.start", "Thread.run")
def patch_threading(module: Any) -> None:
    start = module.Thread.start

    @wraps(start)
    def start_in_run(thread: Any) -> None:
        scope, route = SCOPE.get(), ROUTE.get()
        if scope or route:
            _carry_into(thread, scope, route)
        start(thread)

    module.Thread.start = start_in_run


def _carry_into(thread: Any, scope: Scope | None, route: Route | None) -> None:
    run = thread.run
    worker = Worker.running(getattr(thread, "_target", None) or run, thread.is_alive)

    def run_in_scope(thread: Any) -> None:
        vars(thread).pop("run", None)
        with _carried(scope, route, worker):
            run()

    if scope:
        scope.run.has_threads = True
    # `run` must stay a bound method: other libraries unwrap it and pass the thread themselves.
    thread.run = MethodType(run_in_scope, thread)


@needs("ThreadPoolExecutor.submit")
def patch_thread_pool(module: Any) -> None:
    patch_submit(module.ThreadPoolExecutor, "submit", lambda pool: True)


@needs("ProcessPoolExecutor.submit")
def patch_process_pool(module: Any) -> None:
    patch_submit(module.ProcessPoolExecutor, "submit", lambda pool: False)


@needs("ThreadPool", *(f"Pool.{name}" for name in _POOL_METHODS))
def patch_multiprocessing(module: Any) -> None:
    for name in _POOL_METHODS:
        patch_submit(module.Pool, name, lambda pool: isinstance(pool, module.ThreadPool))


def patch_submit(kind: type, name: str, uses_threads: Callable[[Any], bool]) -> None:
    submit = getattr(kind, name)

    @wraps(submit)
    def submit_in_run(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is None:
            return submit(pool, *args, **kwargs)
        scope.run.has_threads = True
        if uses_threads(pool) or not scope.run.may.write:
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


@contextmanager
def _carried(scope: Scope | None, route: Route | None, worker: Worker | None) -> Iterator[None]:
    tokens = SCOPE.set(scope), ROUTE.set(route), WORKER.set(worker), LANE.set(None)
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)  # type: ignore[arg-type]


def _in_scope(scope: Scope | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_running = True
    try:
        with _carried(scope, None, Worker.running(work, lambda: is_running)):
            return work(*args, **kwargs)
    finally:
        is_running = False


def _blocked(notes: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    install()
    why = "a replay or dry run sent it to another process, which has no trace"
    return _in_scope(
        Scope(BlockingMode(why, notes=notes).run, in_agent=True), work, *args, **kwargs
    )


@needs("Greenlet.add_spawn_callback", "spawn_raw")
def patch_gevent(module: Any) -> None:
    module.Greenlet.add_spawn_callback(_carry_run)
    spawn_raw = module.spawn_raw

    @wraps(spawn_raw)
    def spawn_in_run(function: Any, *args: Any, **kwargs: Any) -> Any:
        _carry_run(greenlet := spawn_raw(function, *args, **kwargs), function)
        return greenlet

    replace_everywhere({spawn_raw: spawn_in_run})


@needs("ThreadPool.spawn")
def patch_gevent_pool(module: Any) -> None:
    patch_submit(module.ThreadPool, "spawn", lambda pool: True)


def _carry_run(greenlet: Any, function: Any = None) -> None:
    """Pass the current run on to a greenlet, setting only dejarun's own context variables."""
    scope, route = SCOPE.get(), ROUTE.get()
    given = greenlet.gr_context
    if not (scope or route) or (given is not None and SCOPE in given):
        return
    if scope:
        scope.run.has_threads = True
    worker = Worker.running(function or getattr(greenlet, "_run", None), lambda: not greenlet.dead)
    greenlet.gr_context = context = Context() if given is None else given.copy()
    context.run(lambda: (SCOPE.set(scope), ROUTE.set(route), WORKER.set(worker)))


@needs("Queue.put", "Queue.get")
def patch_queue(module: Any) -> None:
    if module.Queue.__module__ == module.__name__:  # gevent puts a compiled class in its place
        _watch(module.Queue, "put", ["get"])


@needs("Queue.put_nowait", "Queue.get", "Queue.get_nowait")
def patch_asyncio(module: Any) -> None:
    _watch(module.Queue, "put_nowait", ["get", "get_nowait"])


def _watch(kind: type, put_name: str, get_names: list[str]) -> None:
    put = getattr(kind, put_name)

    @wraps(put)
    def watched_put(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        note_put(_channel(queue))
        return put(queue, *args, **kwargs)

    setattr(kind, put_name, watched_put)
    for name in get_names:
        setattr(kind, name, _watched_get(getattr(kind, name)))


def _watched_get(get: Any) -> Any:
    # This must not be async: under `wait_for`, its body would then run in another task.
    @wraps(get)
    def watched_get(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (channel := _channel(queue)).is_pool:
            note_get(channel)
        return get(queue, *args, **kwargs)

    return watched_get


def _channel(queue: Any) -> Channel:
    channel: Channel | None = vars(queue).get("_dejarun_channel")
    if channel is None:
        channel = vars(queue).setdefault("_dejarun_channel", Channel())
        channel.is_pool = type(queue).__name__ == "LifoQueue"  # urllib3 pools connections in one
    return channel
