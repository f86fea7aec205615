"""The daemon's read-only pages."""

from collections.abc import Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from dejarun.config import Deployment
from dejarun.context import Clock, system_clock
from dejarun.daemon.web.access import AccessControl
from dejarun.daemon.web.pages import Pages
from dejarun.errors import DejarunError
from dejarun.store import Store

__all__ = ["create_app"]


def create_app(
    deployment: Callable[[], Deployment],
    store: Store,
    *,
    clock: Clock = system_clock,
    problems: Callable[[], list[str]] = list,
    routes: Sequence[Route] = (),
    public: Sequence[Route] = (),
) -> Starlette:
    """`deployment` is asked at each request, so that a reload applies at once.

    `problems` are the daemon's own, for the status page. `routes` are guarded like the pages;
    `public` ones answer anybody who can connect.
    """
    pages = Pages(deployment, store, clock, problems)
    guard = Middleware(
        AccessControl,
        settings=lambda: deployment().settings.web,
        public={route.path for route in public},
    )
    return Starlette(
        routes=[*public, *routes, *pages.routes()],
        middleware=[guard],
        exception_handlers=dict.fromkeys((HTTPException, DejarunError, OSError), pages.failure),
    )
