"""The one driver that sends a request live or answers it from the trace, for every HTTP client."""

import time
from collections.abc import Iterable
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any

from dejarun.boundary.core.run import SCOPE, OpenCall, Scope, current_scope
from dejarun.boundary.hooks.http.exchange import Capture, Head, Headers, Replayed, begin_exchange
from dejarun.boundary.tape import serve
from dejarun.net.compression import decompress

# Set while HTTP only carries calls that are recorded higher up.
IS_CARRIER: ContextVar[bool] = ContextVar("dejarun_is_carrier", default=False)


class Client:
    """One request of one library. A subclass gives the steps that differ between libraries.

    In an async client, `body`, `send` and `read` return awaitables.
    """

    def asked(self) -> tuple[str, str, Headers]:
        """The request's method, URL and headers."""
        raise NotImplementedError

    def body(self, limit: int) -> Any:
        """The request's bytes, or None if they are over the limit. It can still be sent whole."""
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
        if (scope := _scope()) is None:
            return self.send()
        try:
            self._drive(scope, is_async=False).send(None)
        except StopIteration as done:  # a sync client never suspends it
            return done.value

    async def answer_async(self) -> Any:
        scope = _scope()
        return await (self._drive(scope, is_async=True) if scope else self.send())

    async def _drive(self, scope: Scope, *, is_async: bool) -> Any:
        body = await _result(self.body(scope.run.max_bytes))
        call = begin_exchange(scope, *self.asked(), body)
        if not call.is_live:
            if is_async:
                await serve.let_tasks_run()
                await serve.wait_as_recorded_async(call)
            else:
                serve.wait_as_recorded(call)
            replayed = Replayed(call)
            return self.build(replayed.head, replayed.chunks())
        token = SCOPE.set(call.scope)
        try:
            response = await self._send_live(call, is_async)
            self.tee(response, Capture(call, self.head(response)))
            return response
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)

    async def _send_live(self, call: OpenCall, is_async: bool) -> Any:
        """In a sealed run it is the run, and not the SDK, that retries a failed model request."""
        run = call.run
        while True:
            response = await _result(self.send())
            if not (run.sealed and call.request.effect == "model"):
                return response
            if (head := self.head(response)).status < 400:
                return response
            body = await _result(self.read(response))
            by_name = {name.lower(): value for name, value in head.headers}
            said = decompress(body, by_name.get("content-encoding", ""), run.max_bytes)
            with run.lock:
                delay = run.retry_delay(call, head.status, by_name, said.decode(errors="replace"))
            if delay is None:
                return self.build(head._replace(headers=_final(head.headers)), [body])
            await _result((_sleep_async if is_async else time.sleep)(delay))


def _scope() -> Scope | None:
    return None if IS_CARRIER.get() else current_scope()


async def _result(step: Any) -> Any:
    return await step if isawaitable(step) else step


def _sleep_async(seconds: float) -> Any:
    import anyio

    return anyio.sleep(seconds)


def _final(headers: Headers) -> Headers:
    """The run has done the retrying, so the SDK is told not to."""
    dropped = ("transfer-encoding", "x-should-retry")
    kept = [(name.lower(), value) for name, value in headers if name.lower() not in dropped]
    return [*kept, ("x-should-retry", "false")]
