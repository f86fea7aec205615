"""The entries of `alerts:` in config.yaml."""

import base64
import re
from datetime import timedelta
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from dejarun.config.specs.fields import Duration, Label, OneOrMore, Spec
from dejarun.results import Kind


def _http_url(url: str) -> str:
    url = url.strip()  # a variable read from a file often ends in a newline
    if "${" in url:  # an unset variable: the receiver is kept, and its messages wait
        return url
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    # The value is not repeated: a receiver's URL is often its password.
    raise ValueError("This is not an HTTP URL. Give one that starts with https:// or http://.")


def signing_key(secret: str) -> bytes:
    """Base64 after an optional whsec_, as Standard Webhooks has it; else the text itself."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    if re.fullmatch(r"[A-Za-z0-9+/]+", encoded) and len(encoded) % 4 != 1:
        return base64.b64decode(f"{encoded}==")
    if secret.startswith("whsec_") and "${" not in secret:
        raise ValueError("What follows whsec_ must be base64. Make one: openssl rand -base64 32")
    return secret.encode()


def _signing_secret(secret: str) -> str:
    signing_key(secret)
    return secret


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f'"{name}" is not a header name. Write it like X-Api-Key.')
        if not re.fullmatch(r"[ -~]*", value.strip()):
            raise ValueError(f"The value of {name} must be one line of ASCII.")
    return {name: value.strip() for name, value in headers.items()}


def _labels(labels: dict[str, str]) -> dict[str, str]:
    for name in labels:
        allowed = re.sub(r"^(?![a-zA-Z_])|[^a-zA-Z0-9_]", "_", name)
        if name != allowed:
            raise ValueError(f'Alertmanager refuses a label named "{name}". Write {allowed}.')
    return labels


def _no_report(report: bool) -> bool:
    if report:
        raise ValueError("A report would page someone. Send it to slack, webhook or apprise.")
    return report


NoReport = Annotated[bool, AfterValidator(_no_report)]
Headers = Annotated[dict[str, str], AfterValidator(_headers)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
Secret = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]


class Match(Spec):
    """Every key that is given must fit, by any one of its values."""

    kind: OneOrMore[Kind] = Field(default_factory=list)
    job: OneOrMore[Label] = Field(default_factory=list)
    case: OneOrMore[Label] = Field(default_factory=list)
    code: OneOrMore[str] = Field(default_factory=list)


class _Receiver(Spec):
    name: str | None = Field(None, min_length=1, max_length=100)
    match: Match = Match()
    report: bool = False


class _HttpReceiver(_Receiver):
    timeout: Duration = timedelta(seconds=10)


class WebhookSpec(_HttpReceiver):
    type: Literal["webhook"]
    url: HttpUrl = Field(repr=False)
    secret: Annotated[Secret, AfterValidator(_signing_secret)] | None = Field(None, repr=False)
    headers: Headers = Field({}, repr=False)


class SlackSpec(_HttpReceiver):
    type: Literal["slack"]
    url: HttpUrl = Field(repr=False)


class PagerDutySpec(_HttpReceiver):
    type: Literal["pagerduty"]
    routing_key: Secret = Field(repr=False)
    url: HttpUrl = "https://events.pagerduty.com/v2/enqueue"
    severity: Literal["critical", "error", "warning", "info"] = "error"
    report: NoReport = False


class AlertmanagerSpec(_HttpReceiver):
    type: Literal["alertmanager"]
    url: HttpUrl = Field(repr=False)
    headers: Headers = Field({}, repr=False)
    labels: Annotated[dict[str, str], AfterValidator(_labels)] = Field(default_factory=dict)
    report: NoReport = False


class AppriseSpec(_Receiver):
    type: Literal["apprise"]
    url: Secret = Field(repr=False)


ReceiverSpec = Annotated[
    WebhookSpec | SlackSpec | PagerDutySpec | AlertmanagerSpec | AppriseSpec,
    Field(discriminator="type"),
]
