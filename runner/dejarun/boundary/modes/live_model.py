"""Prepares the live model requests of a trial, a refresh or a dry-run recording."""

from collections.abc import Iterable
from urllib.parse import urlsplit

import msgspec

from dejarun import providers
from dejarun.boundary.core.call import LIVE, Decision, OpenCall
from dejarun.providers.isolation import Isolation, Refusal
from dejarun.providers.requests import with_model, without_signed_thinking
from dejarun.providers.wire import Object, obj
from dejarun.redaction.redactor import Redactor, holds_stand_in
from dejarun.trace.events import Call, response_text


class ModelSwap(msgspec.Struct, frozen=True):
    """The model that a comparison asks in place of `old`, or else of all models but `kept`."""

    new: str
    old: str | None = None
    kept: tuple[str, ...] = ()

    def applies_to(self, path: str, body: object) -> bool:
        name = providers.split_request(path, body).model
        return name == self.old if self.old else name not in self.kept


class LiveModel:
    """Rewrites each request so that it changes nothing at the provider, or raises Refusal."""

    def __init__(
        self,
        allow_hosted_tools: Iterable[str] = (),
        recorded: Iterable[Call] = (),
        redactor: Redactor | None = None,
        model: ModelSwap | None = None,
    ) -> None:
        asked = (call for call in recorded if call.effect == "model" and call.kind == "http")
        exchanges = ((obj(call.args.get("body")), response_text(call)) for call in asked)
        self._isolation = Isolation(allow_hosted_tools, exchanges)
        self._redactor, self._model = redactor, model
        self._was_asked = self._was_swapped = False  # only the agent's own requests count
        self._sent: dict[int, Object] = {}  # the bodies as they went out, by call
        self._pending: dict[str, OpenCall] = {}  # background requests, by their response's id

    @property
    def kept_its_model(self) -> bool:
        """Whether a model swap was asked for, but applied to none of the agent's requests."""
        return bool(self._model) and self._was_asked and not self._was_swapped

    def decide(self, call: OpenCall, *, is_agents: bool = True) -> Decision:
        self._was_asked |= is_agents
        if call.kind != "http":
            return LIVE
        if call.problem:
            why = f"{call.problem}, so the tools that it names are not known"
            raise Refusal("trace_incomplete", why, "Send less, or raise max_bytes.")
        asked = _body(call)
        body, url = self._isolation.isolated(_path(call), asked), call.url
        body = without_signed_thinking(body, self._is_spoiled)
        if self._model and url and is_agents and self._model.applies_to(_path(call), body):
            url, body = with_model(url, body, self._model.new)
            self._was_swapped = True
        self._sent[call.n] = body
        changed = None if body == asked else msgspec.json.encode(body)
        return Decision("live", body=changed, url=None if url == call.url else url)

    def polled_for(self, request: OpenCall) -> OpenCall | None:
        """Return the background request whose answer this request polls for, if any."""
        if not (self._pending and request.kind == "http" and request.name.startswith("GET ")):
            return None
        return self._pending.get(_path(request).rstrip("/").rpartition("/")[2])

    def saw(self, call: OpenCall, response: str) -> None:
        """Note the answer to an HTTP call, whether it came live or from the trace."""
        call = self.polled_for(call) or call
        sent = self._sent.get(call.n)
        if call.effect == "model":
            self._isolation.saw(_path(call), _body(call), response, sent=sent)
            if sent is not None and (pending := providers.read_reply(response).pending):
                self._pending[pending] = call
        elif "/conversations" in call.name:
            method = call.name.partition(" ")[0]
            self._isolation.saw_other(method, _path(call), _body(call), response)

    def _is_spoiled(self, thinking: str, signature: str) -> bool:
        """Whether redaction changed a thinking block, which then no longer fits its signature."""
        if self._redactor is None or self._isolation.has_made(signature):
            return False
        return holds_stand_in(self._redactor.text(f"{thinking} {signature}"))


def _path(request: OpenCall) -> str:
    return urlsplit(request.url or "").path


def _body(request: OpenCall) -> Object:
    return obj(obj(request.tree()).get("body"))
