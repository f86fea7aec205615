"""Any program's URL, signed as Standard Webhooks specifies."""

import base64
import hmac
import re
import time
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dejarun.receivers.base import Failure, Headers, HttpReceiver, Notification, Secret, encoded
from dejarun.spec import HttpUrl


def _signing_key(secret: str) -> bytes:
    """Base64 after an optional whsec_, as Standard Webhooks has it; else the text itself."""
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
    """One POST of JSON for each piece of news about a case."""

    groups = False

    type: Literal["webhook"]
    url: HttpUrl = Field(repr=False)
    secret: Annotated[Secret, AfterValidator(_signing_secret)] | None = Field(None, repr=False)
    headers: Headers = Field({}, repr=False)

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        (news,), now = notifications, str(int(time.time()))  # compared with the receiver's clock
        headers = {**self.headers, "webhook-id": news.id, "webhook-timestamp": now}
        if self.secret:
            signed = f"{news.id}.{now}.".encode() + encoded(news.data)
            digest = hmac.digest(_signing_key(self.secret), signed, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return self.post(self.url, news.data, headers)
