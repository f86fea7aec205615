"""Receivers that take JSON over HTTP."""

import json
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator

from dejarun.net.retry_after import retry_after
from dejarun.receivers.base import BaseReceiver, Failure
from dejarun.spec import Duration

_TRY_LATER = (408, 425, 429)
_MOST_QUOTED = 4096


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
        # It is slow to import, and most runs are quiet.
        from dejarun.net.client import HttpClient, HttpError

        seconds = self.timeout.total_seconds()
        sent = {"content-type": "application/json"} | {k.lower(): v for k, v in headers.items()}
        try:
            with HttpClient() as client:
                response = client.send(
                    "POST", url, sent, encoded(payload), timeout=seconds, limit=_MOST_QUOTED
                )
        except HttpError as error:
            return Failure(f"no answer in {seconds:g}s" if error.kind == "timeout" else str(error))
        if response.ok:
            return None
        status = response.status
        said = f"HTTP {status} {response.text[:_MOST_QUOTED]}"
        if 300 <= status < 400:
            said = f"HTTP {status}: a redirect is not followed. Give the final address as the url"
        # Many servers answer 500 to a message that they cannot handle.
        refused = 400 <= status <= 500 and status not in _TRY_LATER
        return Failure(said, refused, retry_after(response.headers) or 0, unclear=status == 500)


def encoded(payload: object) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()
