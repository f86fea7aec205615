"""The base classes of receivers, and the types that they take and return."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, field_validator

from dejarun.common.results import Impact, Kind
from dejarun.common.spec import Duration, Label, OneOrMore, Spec
from dejarun.net.retry_after import retry_after

_LONGEST_DETAILS = 20_000
_MARKUP = re.compile(r"<(?=[^\s=])|(?<![\w.+-])@(?=\w)|@(?=everyone|here|channel)|\](?=\()")
_TRY_LATER = (408, 425, 429)
_MOST_QUOTED = 4096


@dataclass(frozen=True)
class Notification:
    """One message, put into words."""

    id: str
    thread: str  # the same for a firing message and its resolution
    title: str
    headline: str  # the title and the first finding, for a lock screen
    body: str
    data: dict[str, Any]  # what a webhook is sent, which is the first alert if there are several

    @property
    def details(self) -> str:
        return fitted(inert(self.body), _LONGEST_DETAILS)


@dataclass(frozen=True)
class Failure:
    """Why a message was not delivered."""

    error: str
    refused: bool = False  # the receiver is up, and may never take this message
    retry_after: float = 0
    unclear: bool = False  # what looks like a refusal may be an outage

    @property
    def is_too_large(self) -> bool:
        return self.error.startswith("HTTP 413")

    @classmethod
    def of(cls, error: Exception, refused: bool = False) -> Self:
        return cls(f"{type(error).__name__}: {error}".removesuffix(": "), refused)


class Match(Spec):
    """The alerts that a receiver wants. Each key that is given must fit, by one of its values."""

    kind: OneOrMore[Kind] = Field(default_factory=list)
    job: OneOrMore[Label] = Field(default_factory=list)
    case: OneOrMore[Label] = Field(default_factory=list)
    code: OneOrMore[str] = Field(default_factory=list)
    impact: OneOrMore[Impact] = Field(default_factory=list)


class BaseReceiver(Spec):
    """An entry of `alerts`. A subclass narrows `type`, adds its keys, and can `send`."""

    groups: ClassVar[bool] = True  # a person reads it, so send one message for each cause
    keeps_state: ClassVar[bool] = False  # holds a firing message open until that one is resolved
    forgets: ClassVar[bool] = False  # must be sent the open alerts repeatedly
    pace: ClassVar[float] = 0  # the fewest seconds between two messages

    type: str
    name: str | None = Field(None, min_length=1, max_length=100)
    match: Match = Match()
    report: bool = False
    activity: bool = Field(False, description="Also tell of acknowledgements and silences.")

    @field_validator("report", "activity")
    @classmethod
    def _not_to_a_pager(cls, wanted: bool) -> bool:
        if wanted and cls.keeps_state:
            raise ValueError("That would page someone. Send it to slack, webhook or apprise.")
        return wanted

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        """Try once to deliver. Only a receiver that `forgets` is given several at once."""
        raise NotImplementedError


Secret = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]


def inert(text: str) -> str:
    """Break up markup with zero-width spaces, so that no chat service reads a mention or link."""
    return _MARKUP.sub("\\g<0>\u200b", text)


def fitted(text: str, limit: int) -> str:
    """Shorten a text by cutting its middle, since a message ends with what to do."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: max(0, limit - tail - 3)]}…\n…{text[len(text) - tail :]}"


def timestamp(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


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
