"""A shop, a carrier, a model and an alert receiver, on one loopback port."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import parse_qs, urlsplit

from dejarun.demo.model import ScriptedModel
from dejarun.errors import ConfigError

_ORDERS = {
    "C-7": [{"id": "A-100", "item": "kettle", "parcel": "P-123", "email": "c7@example.com"}],
    "C-9": [{"id": "A-200", "item": "lamp", "parcel": "P-456", "email": "c9@example.com"}],
}
_TERMS = "<html><main><h1>Terms</h1><p>Automated tracking is allowed.</p></main></html>"


class World:
    """What the loopback server answers, which the story changes as it goes."""

    def __init__(self) -> None:
        self.url = ""
        self.model = ScriptedModel()
        self.refunds: list[str] = []
        self.alerts: list[dict[str, Any]] = []
        self.parcel = {"status": "in transit", "eta": "Friday", "currency": "EUR"}
        self.robots = "User-agent: *\nAllow: /\n"

    def answer(self, path: str, query: dict[str, list[str]], body: Any) -> tuple[int, Any]:
        match path.strip("/").split("/"):
            case ["v1", "chat", "completions"]:
                return 200, self.model.complete(body)
            case ["shop", "orders"]:
                return 200, {"orders": _ORDERS.get(query.get("customer", [""])[0], [])}
            case ["shop", "refunds"]:
                self.refunds.append(body["order_id"])
                return 200, {"refunded": True}
            case ["carrier", "parcels", parcel]:
                return 200, {"id": parcel, **self.parcel}
            case ["carrier", "lockers"]:
                return 200, {"lockers": [{"name": "Central Station", "open": True}]}
            case ["carrier", "terms"]:
                return 200, _TERMS
            case ["robots.txt"]:
                return 200, self.robots
            case ["alerts"]:
                self.alerts.append(body)
                return 200, {}
        return 404, {"error": "not found"}


@contextmanager
def open_world(port: int = 0) -> Iterator[World]:
    world = World()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self) -> None:
            url = urlsplit(self.path)
            sent = self.rfile.read(int(self.headers["content-length"] or 0))
            status, answer = world.answer(url.path, parse_qs(url.query), json.loads(sent or "null"))
            text = answer if isinstance(answer, str) else json.dumps(answer)
            kind = "text/html" if text is _TERMS else "text/plain"
            self.send_response(status)
            self.send_header("Content-Type", kind if text is answer else "application/json")
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = respond

        def handle(self) -> None:
            with suppress(ConnectionError):  # a client may hang up without reading its answer
                super().handle()

        def version_string(self) -> str:
            return "example"

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise ConfigError(f"127.0.0.1:{port}: {error.strerror}. Stop what uses it.") from None
    with server:
        world.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield world
        finally:
            server.shutdown()
