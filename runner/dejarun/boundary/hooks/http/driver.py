"""The one driver that sends a request live or answers it from the trace, for every HTTP client."""

import json
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from inspect import isawaitable
from typing import Any
from urllib.parse import urljoin

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.boundary.core.run import SCOPE, Run, current_scope
from dejarun.boundary.core.settings import settings
from dejarun.boundary.hooks.http import IS_CARRIER
from dejarun.boundary.hooks.http.exchange import (
    Asked,
    Head,
    Headers,
    begin_exchange,
    by_name,
    note_opened,
    without,
)
from dejarun.boundary.hooks.http.responses import Capture, Replayed
from dejarun.boundary.hooks.policy import MISFITS, contained, report_misfit
from dejarun.boundary.tape import serve
from dejarun.boundary.tape.http import origin_of
from dejarun.common.diff import brief
from dejarun.errors import DejarunError
from dejarun.net import left_out
from dejarun.net.compression import decompress
from dejarun.net.left_out import Reason
from dejarun.providers.wire import obj, parse

_TOKEN = "made-up-for-a-replay"
_LIFE = 20  # seconds: within every SDK's margin, so none keeps the token for a live call
_STS_ACTION = re.compile(rb"\bAction=(\w+)")


def reason_for(asked: Asked) -> Reason | None:
    if left_out.is_fetching_credentials():
        return "token"
    headers = by_name(asked.headers)
    return left_out.why_left_out(asked.method, asked.url, headers, settings.ignore_http)


def is_sent(scope: Scope, reason: Reason) -> bool:
    run: Run = scope.run
    if reason == "token":
        return run.may.ask_model or bool(scope.parent and scope.parent.is_live)
    # A dry run is a real run that holds back writes, and a user's pattern may name one.
    return run.may.go_live if reason == "telemetry" else run.may.write


def excuse(run: Run, asked: Asked) -> None:
    """Excuse the replay from making this request.

    A trace from before such requests were left out may hold this one.
    """
    if run.tape:
        with run.lock:
            run.tape.excuse(asked.name)


def made_up_answer(asked: Asked, reason: Reason, sent: bytes | None) -> tuple[Head, bytes]:
    kind, body = "application/json", "{}"
    if reason == "token":
        kind, body = _token(asked.url, sent or b"")
    elif by_name(asked.headers).get("content-type") == "application/x-protobuf":
        kind, body = "application/x-protobuf", ""
    headers = [("content-type", kind), ("content-length", str(len(body)))]
    return Head(200, headers, None), body.encode()


def _token(url: str, sent: bytes) -> tuple[str, str]:
    """A stand-in token response, with the fields that each of the SDKs reads."""
    ends = datetime.now(UTC) + timedelta(seconds=_LIFE)
    date, timestamp = f"{ends:%Y-%m-%dT%H:%M:%SZ}", int(ends.timestamp())
    aws = dict.fromkeys(("AccessKeyId", "SecretAccessKey", "SessionToken", "Token"), _TOKEN)
    aws["Expiration"] = date
    if found := _STS_ACTION.search(sent):
        action, fields = found[1].decode(), "".join(f"<{k}>{v}</{k}>" for k, v in aws.items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return "text/xml", f"<{action}Response>{result}</{action}Response>"
    if url.endswith("/openid-configuration"):
        names = {"token_endpoint": "token", "authorization_endpoint": "authorize", "issuer": ""}
        return "application/json", json.dumps(
            {k: urljoin(url, f"../{v}") for k, v in names.items()}
        )
    oauth = {"access_token": _TOKEN, "token_type": "Bearer", "expires_in": _LIFE}
    others = {"expires_on": timestamp, "accessToken": _TOKEN, "expireTime": date}
    return "application/json", json.dumps(oauth | others | aws)


class Client:
    """One request of one library. A subclass gives the steps that differ between libraries.

    In an async client, `body`, `rewrite`, `send`, `read` and `build` may return awaitables.
    """

    LIBRARY: str
    IS_ASYNC = False

    def asked(self) -> Asked:
        raise NotImplementedError

    def body(self, limit: int) -> Any:
        """The request's bytes, or None if they are over the limit. It can still be sent whole."""
        raise NotImplementedError

    def rewrite(self, asked: Asked, body: bytes) -> Any:
        """Makes `send` send this instead, to the same server. The agent's request is unchanged."""
        raise NotImplementedError

    def send(self) -> Any:
        raise NotImplementedError

    def head(self, response: Any) -> Head:
        raise NotImplementedError

    def read(self, response: Any) -> Any:
        """A live response's bytes, as they came over the wire."""
        raise NotImplementedError

    def tee(self, response: Any, capture: Capture) -> None:
        """Arranges that the capture gets what the agent reads of a live response."""
        raise NotImplementedError

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        """A response of this library, which takes each chunk only when it is read."""
        raise NotImplementedError

    def answer(self) -> Any:
        """The response, or in an async client an awaitable of it."""
        if (scope := exchange_scope()) is None:
            return self.send()
        if self.IS_ASYNC:
            return self._drive(scope)
        try:
            self._drive(scope).send(None)
        except StopIteration as done:  # a sync client never suspends it
            return done.value

    async def _drive(self, scope: Scope) -> Any:
        asked = None
        with contained(scope, self.LIBRARY):
            asked = self.asked()
        if asked is None:
            return await _result(self.send())
        if reason := reason_for(asked):
            return await self._leave_out(scope, asked, reason)
        body = await _result(self.body(scope.run.max_bytes))
        call = begin_exchange(scope, asked, body)
        if not call.is_live:
            if self.IS_ASYNC:
                await serve.let_tasks_run()
                await serve.wait_as_recorded_async(call)
            else:
                serve.wait_as_recorded(call)
            replayed = Replayed(call)
            return await self._built(scope, replayed.head, replayed.chunks())
        token = SCOPE.set(call.scope)
        try:
            if body is not None and (rewritten := _rewritten(call, asked, body)):
                await _result(self.rewrite(*rewritten))
            response = await self._send_live(call)
            with contained(scope, self.LIBRARY):
                self.tee(response, capture := Capture(call, self.head(response)))
                note_opened(call, asked, capture.head, capture.body)
            return response
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)

    async def _built(self, scope: Scope, head: Head, chunks: Iterable[bytes]) -> Any:
        try:
            return await _result(self.build(head, chunks))
        except MISFITS as error:
            report_misfit(Scope(scope.run), self.LIBRARY, error)
            raise

    async def _leave_out(self, scope: Scope, asked: Asked, reason: Reason) -> Any:
        excuse(scope.run, asked)
        if not is_sent(scope, reason):
            head, body = made_up_answer(asked, reason, await _result(self.body(2**16)))
            return await self._built(scope, head, [body])
        # In a run of its own, since a call with no run is taken in by any replay that is open.
        scope_token, carrier_token = SCOPE.set(Scope(Run())), IS_CARRIER.set(True)
        try:
            return await _result(self.send())
        finally:
            IS_CARRIER.reset(carrier_token)
            SCOPE.reset(scope_token)

    async def _send_live(self, call: OpenCall) -> Any:
        """Send the request for real.

        In a sealed run it is the run, and not the SDK, that retries a failed model request.
        """
        run = call.run
        while True:
            response = await _result(self.send())
            if run.may.go_live or call.effect != "model":
                return response
            if (head := self.head(response)).status < 400:
                return response
            body = await _result(self.read(response))
            headers = by_name(head.headers)
            said = decompress(body, headers.get("content-encoding", ""), run.max_bytes)
            with run.lock:
                delay = run.mode.retry_delay(
                    call, head.status, headers, said.decode(errors="replace")
                )
            if delay is None:
                final = head._replace(headers=_final(head.headers, body))
                return await self._built(call.scope, final, [body])
            await _result((_sleep_async if self.IS_ASYNC else time.sleep)(delay))


def exchange_scope() -> Scope | None:
    """The scope of a request. None outside a run, and if another client sends through this one."""
    scope = None if IS_CARRIER.get() else current_scope()
    return None if scope and scope.parent and scope.parent.kind == "http" else scope


def _rewritten(call: OpenCall, asked: Asked, body: bytes) -> tuple[Asked, bytes] | None:
    """What the mode wants sent in place of what the agent asked."""
    if (decision := call.answer) is None:
        return None
    url, new_body = decision.url or asked.url, body if decision.body is None else decision.body
    if (url, new_body) == (asked.url, body):
        return None
    remedy = f"Make the change in the agent itself ({_change(body, new_body)})"
    if by_name(asked.headers).get("authorization", "").startswith("AWS4-"):
        why, remedy = "it is signed with SigV4", f"{remedy}, or use a Bedrock API key."
    elif origin_of(url) != origin_of(asked.url):
        why, remedy = "it would go to another server", f"{remedy}."
    else:
        dropped = ("content-encoding",) if new_body != body else ()
        headers = without(asked.headers, "content-length", "transfer-encoding", *dropped)
        headers.append(("Content-Length", str(len(new_body))))
        return Asked(asked.method, url, headers), new_body
    what = f"a model request was not sent: it had to be changed, and {why}"
    with call.run.lock:
        call.run.mode.on_blocked("request_not_rewritable", what, remedy)
    raise DejarunError(f"{what}. {remedy}")


def _change(body: bytes, new_body: bytes) -> str:
    """What a rewrite does to a request, for its author to do instead."""
    old, new = obj(parse(body)), obj(parse(new_body))
    steps = [f'leave out "{key}"' for key in old if key not in new]
    steps += [f'set "{key}" to {brief(new[key], 60)}' for key in new if old.get(key) != new[key]]
    return "; ".join(steps) or "name the other model"


async def _result(step: Any) -> Any:
    return await step if isawaitable(step) else step


def _sleep_async(seconds: float) -> Any:
    if asyncio := running_asyncio():
        return asyncio.sleep(seconds)
    import anyio  # httpx brings it, and no other client runs on trio

    return anyio.sleep(seconds)


def _final(headers: Headers, body: bytes) -> Headers:
    """The headers of a last answer, which tell the SDK not to retry, as the run has done so."""
    kept = without(headers, "content-length", "transfer-encoding", "x-should-retry")
    added = [("content-length", str(len(body))), ("x-should-retry", "false")]
    return [(name.lower(), value) for name, value in kept] + added
