"""The keys of config.yaml."""

import ipaddress
import operator
import re
from collections.abc import Callable
from datetime import UTC, timedelta, tzinfo
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, Union
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dejarun.common.spec import Duration, HttpUrl, Label, OneOrMore, Spec, is_http_url
from dejarun.config.specs.fields import (
    Location,
    Name,
    RelativePath,
    Schedule,
    checked_by,
    compile_pattern,
)
from dejarun.receivers.base import BaseReceiver
from dejarun.trace.sinks import parse_size
from dejarun.trace.storage.folder import is_url

RECEIVERS = (
    "dejarun.receivers.webhook:WebhookSpec",
    "dejarun.receivers.slack:SlackSpec",
    "dejarun.receivers.pagerduty:PagerDutySpec",
    "dejarun.receivers.alertmanager:AlertmanagerSpec",
    "dejarun.receivers.apprise:AppriseSpec",
)

if TYPE_CHECKING:
    ReceiverSpec = BaseReceiver
else:
    ReceiverSpec = Annotated[Union[*map(resolve_name, RECEIVERS)], Field(discriminator="type")]


_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})")


def _host_and_port(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or int(found[3]) > 65535:
        raise ValueError(
            f'"{address}" is not an address. Give a host and a port: 127.0.0.1:8470 or [::1]:8470.'
        )
    return found[1] or found[2], int(found[3])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ReportSettings(Spec):
    """When the drift report is written, and how long it is kept."""

    schedule: Schedule | None = "0 6 * * *"
    retention: Duration = timedelta(days=90)


class HistorySettings(Spec):
    """How long results are kept."""

    results: Duration = timedelta(days=90)
    trials: Duration = timedelta(days=14)  # the trials' own traces


class JobLimits(Spec):
    """How many jobs of each kind the daemon runs at once."""

    canary: int | None = Field(None, ge=1, description="64, or 16 on PostgreSQL.")
    replay: int = Field(2, ge=1)
    eval: int = Field(4, ge=1)


def _web_address(url: str) -> str:
    if "${" not in url and not is_http_url(url):
        raise ValueError("this is not a web address. Start it with http:// or https://.")
    return url.rstrip("/")


class WebSettings(Spec):
    """Where the pages are served, and to whom."""

    listen: Annotated[str, checked_by(_host_and_port)] = "127.0.0.1:8470"
    token: str | None = Field(None, repr=False)
    admin_token: str | None = Field(None, repr=False)  # for changes, which are off without it
    ingest_token: str | None = Field(None, repr=False)  # for OTLP, which is off without it
    url: Annotated[str, AfterValidator(_web_address)] | None = None  # for links and the Host check

    @property
    def host(self) -> str:
        return _host_and_port(self.listen)[0]

    @property
    def port(self) -> int:
        return _host_and_port(self.listen)[1]

    @property
    def site(self) -> str | None:
        """Where the live pages are, without any password in the address."""
        scheme, _, rest = (self.url or "").partition("://")
        return f"{scheme}://{rest.rpartition('@')[2]}" if rest and "${" not in rest else None

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        tokens = self.token, self.admin_token, self.ingest_token
        token, admin_token, ingest_token = ((each or "").strip() for each in tokens)
        if token and token == admin_token:
            raise ValueError("admin_token is the same as token, which only reads. Give another.")
        if ingest_token and ingest_token in (token, admin_token):
            raise ValueError("ingest_token is given to every exporter, so it must be its own.")
        if not is_loopback(self.host) and not (token or admin_token):
            raise ValueError(
                f"{self.listen} can be reached from other machines, and the pages show traces. "
                'Add token: "${DEJARUN_WEB_TOKEN}", or listen on 127.0.0.1.'
            )
        return self


_RULE = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*([^<>=!]+?)\s*")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}
_TRUTHS = {"true": 1.0, "false": 0.0}


class ScoreRule(NamedTuple):
    """A score's name, a comparison and a value."""

    name: str
    comparison: str
    value: float | str

    @classmethod
    def parse(cls, text: str) -> "ScoreRule":
        """Parse a rule that compares a score with a value. Raises ValueError."""
        if not (found := _RULE.fullmatch(text)) or re.search("[<>=]", found[1]):
            raise ValueError(
                f'"{text}" is not a rule. Give a score\'s name, a comparison and a value, '
                "as in 'user-feedback < 1' or 'verdict = wrong'."
            )
        rule = cls(found[1].strip("\"'"), found[2], _comparable(found[3].strip("\"'")))
        if isinstance(rule.value, str) and rule.comparison[0] in "<>":
            raise ValueError(f'"{found[3]}" is not a number such as 0.5. For a label, use = or !=.')
        return rule

    def fails(self, name: str, value: float | None, label: str) -> bool:
        given = [
            each for each in (value, _comparable(label) if label else None) if each is not None
        ]
        alike = (each for each in given if isinstance(each, str) == isinstance(self.value, str))
        compare = _COMPARISONS[self.comparison]
        return name == self.name and any(compare(each, self.value) for each in alike)


def _comparable(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return _TRUTHS.get(text.casefold(), text.casefold())


ScoreRules = OneOrMore[Annotated[str, checked_by(ScoreRule.parse)]]


class _Source(Spec):
    url: HttpUrl
    failed: ScoreRules = Field(default=[], description="Such as: user-feedback < 1")
    agent: Label | None = Field(default=None, description="File every run under this agent.")
    schedule: Schedule = "every 1h"


class LangfuseSource(_Source):
    """A Langfuse project, identified by its API keys."""

    type: Literal["langfuse"]
    public_key: str = Field(repr=False)
    secret_key: str = Field(repr=False)


class LangSmithSource(_Source):
    """A LangSmith tracing project."""

    type: Literal["langsmith"]
    project: str
    api_key: str = Field(repr=False)
    workspace: str | None = Field(default=None, description="Its id, if the key has several.")


Source = LangfuseSource | LangSmithSource


def time_zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


def _zone_name(name: str) -> str:
    try:
        time_zone(name)
    except (KeyError, ValueError, OSError):
        known = {zone.lower(): zone for zone in available_timezones()}
        if name.lower() in known:
            return known[name.lower()]
        close = get_close_matches(name.lower(), known, n=1)
        remedy = f'Did you mean "{known[close[0]]}"?' if close else "Name one like Europe/Paris."
        raise ValueError(f'"{name}" is not a time zone. {remedy}') from None
    return name


def _check_pattern(pattern: str) -> None:
    if compile_pattern(pattern).fullmatch(""):
        raise ValueError(f'"{pattern}" matches empty text. Use + in place of *.')


def _check_broker(url: str) -> None:
    place = r"(?:[^/?#]*@)?(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?"
    if not re.fullmatch(rf"rediss?://{place}(?:/\d*)?(?:\?.*)?", url):
        raise ValueError(
            "this is not the URL of a Redis database. Write it like redis://host:6379/0, "
            "with any password percent-encoded."
        )


def _check_database(url: str) -> None:
    if not re.match(r"(postgresql|postgres|sqlite)(\+\w+)?://", url):
        raise ValueError("This URL must start with postgresql://.")


def _beside_the_file(default: object) -> Any:
    """Declare a default path that is relative to the config file's folder."""
    return Field(default=default, validate_default=True)


_Size = Annotated[int, BeforeValidator(parse_size, json_schema_input_type=int | str)]


class TraceSettings(Spec):
    """Where production traces are kept, and for how long."""

    dir: Location = _beside_the_file("traces")
    retention: Duration = timedelta(days=30)
    max_disk: _Size | None = Field(
        default=None, description="The most that the folder may hold, in bytes or as 2GB."
    )
    failed: ScoreRules = Field(
        default=[], description="Imported scores that mean failure, such as: user-feedback < 1"
    )
    sources: list[Annotated[Source, Field(discriminator="type")]] = Field(default=[])

    @field_validator("max_disk")
    @classmethod
    def _only_for_a_folder(cls, size: int | None, info: ValidationInfo) -> int | None:
        if size and is_url(info.data.get("dir", "")):
            raise ValueError("It bounds a folder, and dir is a URL. Use retention for a bucket.")
        return size


class RedactSettings(Spec):
    """Additions to the default redaction rules."""

    fields: OneOrMore[Name] = Field(default=[])
    patterns: OneOrMore[Annotated[str, checked_by(_check_pattern)]] = Field(default=[])
    allow: OneOrMore[Name] = Field(default=[])
    personal: bool | None = Field(
        default=None,
        description="Hide personal data, as by default. If not set, a trace keeps its own setting.",
    )


class Settings(Spec):
    """The whole of config.yaml."""

    timezone: Annotated[str, AfterValidator(_zone_name)] = "UTC"
    state: RelativePath = _beside_the_file(".dejarun")
    traces: TraceSettings = _beside_the_file({})
    suites: RelativePath = _beside_the_file("suites")
    canaries: RelativePath = _beside_the_file("canaries")
    redact: RedactSettings = RedactSettings()
    report: ReportSettings = Field(default_factory=ReportSettings)
    history: HistorySettings = Field(default_factory=HistorySettings)
    web: WebSettings = Field(default_factory=WebSettings.model_construct)
    max_jobs: JobLimits = Field(default_factory=JobLimits.model_construct)
    heartbeat: HttpUrl | None = Field(default=None, repr=False)
    alerts: list[ReceiverSpec] = Field(default=[])
    database: Annotated[str, checked_by(_check_database)] | None = Field(default=None, repr=False)
    broker: Annotated[str, checked_by(_check_broker)] | None = Field(default=None, repr=False)
