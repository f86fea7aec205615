"""The entries of `alerts:` in config.yaml."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from dejarun.config.fields import Spec
from dejarun.results import Kind


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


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


HttpUrl = Annotated[str, AfterValidator(_http_url)]
Secret = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Match(Spec):
    """Every key that is given must fit, by any one of its values."""

    kind: Annotated[tuple[Kind, ...], BeforeValidator(_listed)] = ()
    job: Patterns = ()
    case: Patterns = ()
    code: Patterns = ()


class _Receiver(Spec):
    name: str | None = Field(None, min_length=1, max_length=100)
    match: Match = Match()
    report: bool = False


class WebhookSpec(_Receiver):
    type: Literal["webhook"]
    url: HttpUrl = Field(repr=False)
    secret: Secret | None = Field(None, repr=False)
    headers: dict[str, str] = Field({}, repr=False)


class SlackSpec(_Receiver):
    type: Literal["slack"]
    url: HttpUrl = Field(repr=False)


class PagerDutySpec(_Receiver):
    type: Literal["pagerduty"]
    routing_key: Secret = Field(repr=False)
    url: HttpUrl = "https://events.pagerduty.com/v2/enqueue"
    severity: Literal["critical", "error", "warning", "info"] = "error"
    report: Literal[False] = False  # a summary must not page anyone


class AlertmanagerSpec(_Receiver):
    type: Literal["alertmanager"]
    url: HttpUrl = Field(repr=False)
    headers: dict[str, str] = Field({}, repr=False)
    labels: dict[Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")], str] = {}
    report: Literal[False] = False


class AppriseSpec(_Receiver):
    type: Literal["apprise"]
    url: Secret = Field(repr=False)


ReceiverSpec = Annotated[
    WebhookSpec | SlackSpec | PagerDutySpec | AlertmanagerSpec | AppriseSpec,
    Field(discriminator="type"),
]
