"""Process-wide settings."""

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from fnmatch import fnmatchcase

from dejarun.durations import parse_duration
from dejarun.errors import ConfigError
from dejarun.redaction.rules import rules_from
from dejarun.trace.storage.location import checked_url, is_url
from dejarun.trace.writer import DEFAULT_MAX_BYTES


class Settings:
    traces: str | None = None
    retention: timedelta | None = None
    redact: Mapping[str, Iterable[str]] | None = None
    max_bytes = DEFAULT_MAX_BYTES
    release: str | None = None
    mcp: Mapping[str, tuple[str, ...]] = {}

    def traces_location(self) -> str:
        return self.traces or os.environ.get("DEJARUN_TRACES") or "traces"

    def is_mcp_read(self, server: str, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.mcp.get(server, ()))


settings = Settings()


def recording_is_on() -> bool:
    return os.environ.get("DEJARUN_RECORD", "").lower() not in ("0", "false", "no", "off")


def configure(
    *,
    traces: str | os.PathLike[str] | None = None,
    retention: str | timedelta | None = None,
    redact: Mapping[str, Iterable[str]] | None = None,
    max_bytes: int | None = None,
    release: str | None = None,
    mcp: Mapping[str, Mapping[str, Iterable[str]]] | None = None,
) -> None:
    """Change the given settings for runs that start from now on. The others stay."""
    if max_bytes is not None and (not isinstance(max_bytes, int) or max_bytes < 1):
        raise ConfigError(f"configure: max_bytes is {max_bytes!r}. Give a number of bytes.")
    given = {
        "traces": None if traces is None else _traces(os.fspath(traces)),
        "retention": None if retention is None else _retention(retention),
        "redact": None if redact is None else _redaction(redact),
        "max_bytes": max_bytes,
        "release": None if release is None else str(release),
        "mcp": None if mcp is None else {name: _reads(name, mcp[name]) for name in mcp},
    }
    vars(settings).update({key: value for key, value in given.items() if value is not None})


def as_tuple(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _traces(given: str) -> str:
    try:
        return checked_url(given) if is_url(given) else given
    except ConfigError as error:
        raise ConfigError(f"configure: traces: {error}") from None


def _retention(given: str | timedelta) -> timedelta:
    try:
        return parse_duration(given)
    except ValueError as error:
        raise ConfigError(f"configure: retention: {error}") from None


def _redaction(given: Mapping[str, Iterable[str]]) -> Mapping[str, Iterable[str]]:
    if not isinstance(given, Mapping) or set(given) - {"fields", "patterns", "allow"}:
        raise ConfigError(
            'configure: redact takes a dict of lists, with the keys "fields", "patterns" and '
            '"allow". The default rules always apply.'
        )
    copy = {key: as_tuple(entries) for key, entries in given.items()}
    rules_from(copy)  # a bad pattern is refused now, not in the middle of a run
    return copy


def _reads(server: str, given: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    if not isinstance(given, Mapping) or set(given) - {"read"}:
        raise ConfigError(
            f'configure: mcp names the reads of a server, as in {{"{server}": {{"read": '
            '["get_*"]}}. All its other tools are writes.'
        )
    return as_tuple(given.get("read", ()))
