"""Receivers that take JSON over HTTP."""

import asyncio
import json
import logging
import os
import re
import ssl
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator

from dejarun.net.retry_after import retry_after
from dejarun.receivers.base import BaseReceiver, Failure
from dejarun.spec import Duration

if TYPE_CHECKING:
    import httpx

_TRY_LATER = (408, 425, 429)
_HEADERS = {
    "content-type": "application/json",
    "user-agent": "dejarun",
    "accept-encoding": "identity",
}

# httpx logs every URL that it requests, and a receiver's URL is often its password.
_posting: ContextVar[bool] = ContextVar("posting", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _posting.get())


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f'"{name}" is not a header name. Write it like X-Api-Key.')
        if not re.fullmatch(r"[ -~]*", value.strip()):
            raise ValueError(f"The value of {name} must be one line of ASCII.")
    return {name: value.strip() for name, value in headers.items()}


Headers = Annotated[dict[str, str], AfterValidator(_headers)]


class HttpReceiver(BaseReceiver):
    """A receiver whose `send` is one POST."""

    timeout: Duration = timedelta(seconds=10)

    def post(self, url: str, payload: object, headers: Mapping[str, str] = {}) -> Failure | None:
        import httpx  # slow to import, and most runs are quiet

        seconds, sent = self.timeout.total_seconds(), httpx.Headers(_HEADERS)
        sent.update(headers)

        # Async for the sake of one deadline: httpx's own timeouts bound each read, not the total.
        async def post() -> Failure | None:
            _posting.set(True)
            verify = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            async with (
                asyncio.timeout(seconds),
                httpx.AsyncClient(verify=verify, timeout=None) as client,
                client.stream("POST", url, content=encoded(payload), headers=sent) as response,
            ):
                return None if response.is_success else await _failure(response)

        try:
            return asyncio.run(post())
        except TimeoutError:
            return Failure(f"no answer in {seconds:g}s")
        except httpx.HTTPError as error:
            return Failure.of(error)


def encoded(payload: object) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


@cache
def _trust(*environment: str | None) -> ssl.SSLContext:
    """Reading the certificates takes longer than a request."""
    import httpx

    return httpx.create_ssl_context()


async def _failure(response: "httpx.Response") -> Failure:
    status, said = response.status_code, b""
    async for chunk in response.aiter_raw():
        said += chunk
        if len(said) > 4096:
            break
    error = f"HTTP {status} {said[:4096].decode(errors='replace')}"
    if 300 <= status < 400:
        error = f"HTTP {status}: a redirect is not followed. Give the final address as the url"
    refused = 400 <= status < 500 and status not in _TRY_LATER
    return Failure(error, refused, retry_after(response.headers) or 0)
