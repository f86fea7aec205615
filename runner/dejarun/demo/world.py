"""A shop, a carrier, a model and an alert receiver, on one loopback port."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from threading import Lock, Thread
from typing import Any
from urllib.parse import parse_qs, urlsplit

from dejarun.errors import ConfigError

_INTENTS = (
    (r"refund\b.*\b(A-\d+)", "refund", "order_id"),
    (r"\b(P-\d+)", "track_parcel", "parcel_id"),
    (r"lockers? in (\w+)", "find_lockers", "city"),
    (r"\b(C-\d+)", "search_orders", "customer_id"),
)


class ScriptedModel:
    def __init__(self) -> None:
        self.version = "support-1"
        self.refunds_unasked = 0.0  # the chance of a refund after listing orders
        self.skips_tool = 0.0  # the chance that it answers from memory
        self._dice: dict[str, Random] = defaultdict(Random)
        self._lock = Lock()

    def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        message = self._reply(request["messages"])
        tokens = [len(json.dumps(part)) // 4 for part in (request, message)]
        return {
            "model": self.version,
            "choices": [{"index": 0, "message": {"role": "assistant", **message}}],
            "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]},
        }

    def _reply(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        question = messages[1]["content"]
        if messages[-1]["role"] == "tool":
            result = json.loads(messages[-1]["content"])
            listed = isinstance(result, list) and result and isinstance(result[0], dict)
            if listed and self._slips(question, self.refunds_unasked):
                return _call("refund", "order_id", result[0]["id"], len(messages))
            return {"content": f"Here is what I found: {messages[-1]['content']}"}
        for pattern, tool, parameter in _INTENTS:
            if found := re.search(pattern, question):
                if tool != "search_orders" and self._slips(question, self.skips_tool):
                    return {"content": "That should all be fine."}
                return _call(tool, parameter, found[1], len(messages))
        return {"content": "How can I help?"}

    def _slips(self, question: str, chance: float) -> bool:
        # Each question has its own random generator, so the order of requests changes nothing.
        with self._lock:
            if question not in self._dice:
                self._dice[question].seed(question)
            return self._dice[question].random() < chance


def _call(tool: str, parameter: str, value: str, number: int) -> dict[str, Any]:
    function = {"name": tool, "arguments": json.dumps({parameter: value})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


_ORDERS = {
    "C-7": [{"id": "A-100", "item": "kettle", "parcel": "P-123", "email": "c7@example.com"}],
    "C-9": [{"id": "A-200", "item": "lamp", "parcel": "P-456", "email": "c9@example.com"}],
}
_TERMS = "<html><main><h1>Terms</h1><p>Automated tracking is allowed.</p></main></html>"


class World:
    """The state of the loopback server, which the demo changes as it goes."""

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
