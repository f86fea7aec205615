"""The daemon's pages and its API."""

from collections.abc import Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from dejarun.config import Deployment
from dejarun.context import Clock, system_clock
from dejarun.daemon.requested_runs import RequestedRuns
from dejarun.daemon.web.access import AccessControl, Tokens
from dejarun.daemon.web.api import Api
from dejarun.daemon.web.changes import Changes
from dejarun.daemon.web.pages import Pages
from dejarun.daemon.web.reads import Reads
from dejarun.errors import DejarunError
from dejarun.store import Store

__all__ = ["Tokens", "create_app"]


def create_app(
    deployment: Callable[[], Deployment],
    store: Store,
    *,
    clock: Clock = system_clock,
    tokens: Tokens | None = None,
    runs: RequestedRuns | None = None,
    problems: Callable[[], list[str]] = list,
    routes: Sequence[Route] = (),
    public: Sequence[Route] = (),
) -> Starlette:
    """`deployment` is asked at each request, so that a reload applies at once.

    `problems` are the daemon's own, for the status page. `routes` are guarded like the pages;
    `public` ones answer anybody who can connect.
    """
    reads = Reads(deployment, store, clock)
    tokens = tokens or Tokens(deployment)
    changes = Changes(reads, runs)
    pages = Pages(changes, tokens, problems)
    guard = Middleware(
        AccessControl,
        tokens=tokens,
        public={route.path for route in public},
    )
    app = Starlette(
        routes=[
            *public,
            *routes,
            *Api(reads, changes).routes(),
            *pages.routes(),
        ],
        middleware=[guard],
        exception_handlers=dict.fromkeys((HTTPException, DejarunError, OSError), pages.failure),
    )
    app.state.tokens = tokens
    return app
