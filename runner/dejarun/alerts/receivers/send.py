"""One attempt to hand a message to a receiver."""

import asyncio
import json
import logging
import os
import re
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime, tzinfo
from email.utils import parsedate_to_datetime
from functools import cache
from urllib.parse import unquote

import httpx

from dejarun.alerts import wording
from dejarun.alerts.receivers import payloads
from dejarun.alerts.receivers.failure import Failure
from dejarun.config.specs.receivers import (
    AlertmanagerSpec,
    AppriseSpec,
    PagerDutySpec,
    ReceiverSpec,
    SlackSpec,
    WebhookSpec,
)
from dejarun.store import Message

_TRY_LATER = (408, 425, 429)
_ALERTS_PATH = "/api/v2/alerts"

# httpx logs every URL that it requests, and a receiver's URL is often its password.
_posting: ContextVar[bool] = ContextVar("posting", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _posting.get())


def send(spec: ReceiverSpec, messages: Sequence[Message], zone: tzinfo) -> Failure | None:
    """Only Alertmanager takes several messages at once."""
    try:
        failure = _send(spec, messages, zone)
    except (httpx.HTTPError, OSError) as error:
        failure = Failure(
            f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        )
    except Exception as error:  # one message that cannot be sent must not stop the rest
        failure = Failure(f"{type(error).__name__}: {error}", refused=True)
    return failure and replace(failure, error=wording.line(_without_secrets(failure.error, spec)))


def _send(spec: ReceiverSpec, messages: Sequence[Message], zone: tzinfo) -> Failure | None:
    message, now = messages[0], datetime.now(UTC)  # receivers compare this with their own clocks
    match spec:
        case WebhookSpec():
            body = _json(payloads.webhook(message))
            signature = payloads.webhook_headers(message.id, body, spec.secret, now)
            return _post(spec, spec.url, body, {**spec.headers, **signature})
        case SlackSpec():
            return _post(spec, spec.url, _json(payloads.slack(message, zone)), {})
        case PagerDutySpec():
            return _post(spec, spec.url, _json(payloads.pagerduty(message, spec, zone)), {})
        case AlertmanagerSpec():
            address, mark, query = spec.url.partition("?")
            url = address.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH + mark + query
            alerts = [payloads.alertmanager(one, spec, zone, now) for one in messages]
            return _post(spec, url, _json(alerts), spec.headers)
        case AppriseSpec():
            return _notify(spec, message, zone)


def _json(payload: object) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


def _post(
    spec: WebhookSpec | SlackSpec | PagerDutySpec | AlertmanagerSpec,
    url: str,
    body: bytes,
    headers: Mapping[str, str],
) -> Failure | None:
    seconds = spec.timeout.total_seconds()
    sent = httpx.Headers(
        {"content-type": "application/json", "user-agent": "dejarun", "accept-encoding": "identity"}
    )
    sent.update(headers)

    # Async for the sake of one deadline: httpx's own timeouts bound each read, not the total.
    async def post() -> Failure | None:
        _posting.set(True)
        verify = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        async with (
            asyncio.timeout(seconds),
            httpx.AsyncClient(verify=verify, timeout=None) as client,
            client.stream("POST", url, content=body, headers=sent) as response,
        ):
            return None if response.is_success else await _failure(response)

    try:
        return asyncio.run(post())
    except TimeoutError:
        return Failure(f"no answer in {seconds:g}s")


@cache
def _trust(*environment: str | None) -> ssl.SSLContext:
    """Reading the certificates takes longer than a request."""
    return httpx.create_ssl_context()


async def _failure(response: httpx.Response) -> Failure:
    status, said = response.status_code, b""
    async for chunk in response.aiter_raw():
        said += chunk
        if len(said) > 4096:
            break
    error = f"HTTP {status} {said[:4096].decode(errors='replace')}"
    if 300 <= status < 400:
        error = f"HTTP {status}: a redirect is not followed. Give the final address as the url"
    return Failure(
        error,
        refused=400 <= status < 500 and status not in _TRY_LATER,
        retry_after=_seconds(response.headers.get("retry-after", "")),
    )


def _seconds(retry_after: str) -> float:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError, TypeError, OverflowError):
        return max(0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return 0


def _notify(spec: AppriseSpec, message: Message, zone: tzinfo) -> Failure | None:
    try:
        import apprise
    except ImportError:
        return Failure('Apprise is not installed: pip install "dejarun[notify]"')
    notifier = apprise.Apprise()
    if not notifier.add(spec.url):
        return Failure("Apprise does not take this url. Compare it with the service's Apprise page")
    kinds = {"firing": apprise.NotifyType.FAILURE, "resolved": apprise.NotifyType.SUCCESS}
    sent = notifier.notify(
        title=payloads.inert(wording.title(message)),
        body=payloads.inert(wording.body(message, zone)),
        notify_type=kinds[message.alerts[0].state] if message.alerts else apprise.NotifyType.INFO,
        body_format=apprise.NotifyFormat.TEXT,
    )
    return None if sent else Failure("Apprise could not send it", refused=True)


def _without_secrets(text: str, spec: ReceiverSpec) -> str:
    """An error page may repeat the path or a header that it was sent."""
    values = spec.model_dump()
    private = [values.get("secret"), values.get("routing_key"), *values.get("headers", {}).values()]
    address = re.sub(r"^\w+://([^/@]*@)?[^/?]*", r"\1", spec.url)
    for value in (address, unquote(address), *private):
        for part in sorted(re.split(r"[\s/?&=:@]", value or ""), key=len, reverse=True):
            if len(part) >= 6:
                text = text.replace(part, "…")
    return text
