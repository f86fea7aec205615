"""A new greenlet starts with no context variables, so these carry the run for gevent's."""

from contextvars import Context
from functools import wraps
from typing import Any

from dejarun.boundary.core.lanes import WORKER, Worker
from dejarun.boundary.core.run import ROUTE, SCOPE
from dejarun.boundary.hooks.policy import needs, replace_everywhere
from dejarun.boundary.hooks.threads import patch_submit


@needs("Greenlet.add_spawn_callback", "spawn_raw")
def patch(module: Any) -> None:
    module.Greenlet.add_spawn_callback(_carry_run)
    spawn_raw = module.spawn_raw

    @wraps(spawn_raw)
    def spawn_in_run(function: Any, *args: Any, **kwargs: Any) -> Any:
        _carry_run(greenlet := spawn_raw(function, *args, **kwargs), function)
        return greenlet

    replace_everywhere(spawn_raw, spawn_in_run)


@needs("ThreadPool.spawn")
def patch_thread_pool(module: Any) -> None:
    patch_submit(module.ThreadPool, "spawn", lambda pool: True)


def _carry_run(greenlet: Any, function: Any = None) -> None:
    """Only dejarun's own variables: the rest of its context stays as gevent leaves it."""
    scope, route = SCOPE.get(), ROUTE.get()
    given = greenlet.gr_context
    if not (scope or route) or (given is not None and SCOPE in given):
        return
    if scope:
        scope.run.has_threads = True
    worker = Worker.running(function or getattr(greenlet, "_run", None), lambda: not greenlet.dead)
    greenlet.gr_context = context = Context() if given is None else given.copy()
    context.run(lambda: (SCOPE.set(scope), ROUTE.set(route), WORKER.set(worker)))
