"""Any program's URL, signed as Standard Webhooks specifies."""

import base64
import hmac
import re
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from dejarun.common.spec import HttpUrl
from dejarun.receivers.base import (
    Failure,
    Headers,
    HttpReceiver,
    Notification,
    Secret,
    encoded,
    fitted,
)

_USUAL, _SMALL = 64_000, 2000  # bytes. Express, for one, takes 100 kB by default.
_MAY_BE_LONG = ("findings", "old_evidence", "impact_detail", "summary")


def _signing_key(secret: str) -> bytes:
    """A secret's key: the base64 after an optional whsec_, or else the text itself."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    if re.fullmatch(r"[A-Za-z0-9+/]+", encoded) and len(encoded) % 4 != 1:
        return base64.b64decode(f"{encoded}==")
    if secret.startswith("whsec_") and "${" not in secret:
        raise ValueError("What follows whsec_ must be base64. Make one: openssl rand -base64 32")
    return secret.encode()


def _signing_secret(secret: str) -> str:
    _signing_key(secret)
    return secret


class WebhookSpec(HttpReceiver):
    """A URL that gets one POST of JSON for each alert about a case."""

    groups = False

    type: Literal["webhook"]
    url: HttpUrl = Field(repr=False)
    secret: Annotated[Secret, AfterValidator(_signing_secret)] | None = Field(None, repr=False)
    headers: Headers = Field({}, repr=False)

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        (news,) = notifications
        failure = self._post_signed(news.id, data := _within(news.data, _USUAL))
        if failure and failure.is_too_large and (less := _within(news.data, _SMALL)) != data:
            return self._post_signed(news.id, less)
        return failure

    def _post_signed(self, message: str, data: dict[str, Any]) -> Failure | None:
        now = str(int(time.time()))  # compared with the receiver's clock
        headers = {**self.headers, "webhook-id": message, "webhook-timestamp": now}
        if self.secret:
            signed = f"{message}.{now}.".encode() + encoded(data)
            digest = hmac.digest(_signing_key(self.secret), signed, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return self.post(self.url, data, headers)


def _within(data: dict[str, Any], limit: int) -> dict[str, Any]:
    """Shorten a payload's long texts and lists until it fits the limit."""
    fitting, size = data, limit
    while len(encoded(fitting)) > limit and size > 100:
        size //= 2
        long = {key: _cut(data[key], size) for key in _MAY_BE_LONG if key in data}
        fitting = data | long | {"cut": True}
    return fitting


def _cut(value: Any, size: int) -> Any:
    if isinstance(value, dict):  # a command is of no use unless it is whole
        return {key: item if key == "accept" else _cut(item, size) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cut(item, size) for item in value[: max(2, size // 20)]]
    return fitted(value, size) if isinstance(value, str) else value
