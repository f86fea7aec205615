"""The keys of config.yaml."""

import re
from datetime import UTC, timedelta, tzinfo
from difflib import get_close_matches
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

import re2
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from dejarun.config.specs.fields import Duration, Location, Name, OneOrMore, RelativePath, Spec
from dejarun.config.specs.receivers import ReceiverSpec
from dejarun.config.specs.service import HistorySettings, JobLimits, ReportSettings, WebSettings
from dejarun.config.specs.sources import ScoreRules, Source
from dejarun.spec import HttpUrl
from dejarun.trace.disk import parse_size
from dejarun.trace.storage.location import is_url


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


def _pattern(pattern: str) -> str:
    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(pattern, options)
    except re2.error:
        raise ValueError(
            f'"{pattern}" is not an RE2 pattern. Check its brackets; '
            "RE2 has no look-around or back-references."
        ) from None
    if compiled.fullmatch(""):
        raise ValueError(f'"{pattern}" matches empty text. Use + in place of *.')
    return pattern


def _redis(url: str) -> str:
    place = r"(?:[^/?#]*@)?(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?"
    if not re.fullmatch(rf"rediss?://{place}(?:/\d*)?(?:\?.*)?", url):
        raise ValueError(
            "this is not the URL of a Redis database. Write it like redis://host:6379/0, "
            "with any password percent-encoded."
        )
    return url


def _url_of(*schemes: str) -> AfterValidator:
    def validate(url: str) -> str:
        if not re.match(rf"({'|'.join(schemes)})(\+\w+)?://", url):
            raise ValueError(f"This URL must start with {schemes[0]}://.")
        return url

    return AfterValidator(validate)


def _beside_the_file(default: object) -> Any:
    """A default path that starts from the file's folder, as a path written in the file does."""
    return Field(default=default, validate_default=True)


_Size = Annotated[int, BeforeValidator(parse_size, json_schema_input_type=int | str)]


class TraceSettings(Spec):
    """`traces`: where production runs are kept, and for how long."""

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
    """`redact`: additions to the default redaction rules."""

    fields: OneOrMore[Name] = Field(default=[])
    patterns: OneOrMore[Annotated[str, AfterValidator(_pattern)]] = Field(default=[])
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
    database: Annotated[str, _url_of("postgresql", "postgres", "sqlite")] | None = Field(
        default=None, repr=False
    )
    broker: Annotated[str, _url_of("redis", "rediss"), AfterValidator(_redis)] | None = Field(
        default=None, repr=False
    )
