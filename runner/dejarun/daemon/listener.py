"""The HTTP server, on a thread."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import uvicorn
from starlette.types import ASGIApp

from dejarun.config import Deployment
from dejarun.errors import ConfigError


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
