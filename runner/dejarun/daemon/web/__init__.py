"""The daemon's pages and its API, and the HTTP server that serves them on a thread."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Thread

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route
from starlette.types import ASGIApp

from dejarun.config import Deployment
from dejarun.daemon.tasks import RequestedRuns
from dejarun.daemon.web.access import AccessControl, Tokens
from dejarun.daemon.web.api import Api
from dejarun.daemon.web.pages import Pages
from dejarun.daemon.web.reads import Reads
from dejarun.errors import ConfigError, DejarunError
from dejarun.runtime.context import Clock, system_clock
from dejarun.store import Store

__all__ = ["Tokens", "address", "bind", "create_app", "serving"]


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
    """Build the web application.

    `problems` are the daemon's own, for the status page. `routes` are guarded like the pages;
    `public` ones answer anybody who can connect.
    """
    reads = Reads(deployment, store, clock)
    tokens = tokens or Tokens(deployment)
    api = Api(reads, runs)
    pages = Pages(reads, api, problems)
    app = Starlette(
        routes=[*public, *routes, *api.routes(), *pages.routes()],
        middleware=[Middleware(AccessControl, tokens, {route.path for route in public})],
        exception_handlers=dict.fromkeys((HTTPException, DejarunError, OSError), pages.failure),
    )
    app.state.tokens = tokens
    return app


def bind(deployment: Deployment) -> socket.socket:
    web = deployment.settings.web
    family = socket.AF_INET6 if ":" in web.host else socket.AF_INET
    try:
        return socket.create_server((web.host, web.port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(
            f"{deployment.file.name}: cannot listen on {web.listen} ({reason}). "
            'Free that address, or give another: web: {listen: "127.0.0.1:8471"}.'
        ) from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # a URL may carry the token
        lifespan="off",
        loop="asyncio",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(settings)
    thread = Thread(target=server.run, args=[[listener]], name="dejarun web", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)
