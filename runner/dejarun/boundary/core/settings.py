"""The recorder's settings, which hold for the whole process, and configure()."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from dejarun.common.durations import parse_duration
from dejarun.errors import ConfigError
from dejarun.net.left_out import check_pattern
from dejarun.redaction.rules import rules_from
from dejarun.trace.sinks import parse_size
from dejarun.trace.storage.folder import as_path, checked_url, is_url
from dejarun.trace.writer import DEFAULT_MAX_BYTES

Redaction = Mapping[str, Any]


class Settings:
    """The values given to configure(), with defaults for the rest."""

    traces: str | None = None
    retention: timedelta | None = None
    redact: Redaction | None = None
    max_bytes = DEFAULT_MAX_BYTES
    max_disk: int | None = None
    sample: float | None = None
    release: str | None = None
    mcp: Mapping[str, tuple[str, ...]] = {}
    ignore_http: tuple[str, ...] = ()
    model_endpoints: tuple[str, ...] = ()
    allow_hosted_tools: tuple[str, ...] = ()
    _fixed: tuple[str, str] | None = None  # the traces folder as given, and its absolute path

    def traces_location(self) -> str:
        """The folder or URL for traces. A relative folder stays where it was at its first use."""
        given = self.traces or os.environ.get("DEJARUN_TRACES") or "traces"
        if not (self._fixed and self._fixed[0] == given):
            try:
                self._fixed = given, given if is_url(given) else os.path.abspath(as_path(given))
            except OSError:  # the working folder is gone, which writing will report
                return given
        return self._fixed[1]

    def sample_share(self) -> float:
        variable = os.environ.get("DEJARUN_SAMPLE", "")
        return _share_from_variable(variable) if self.sample is None else self.sample

    def is_mcp_read(self, server: str, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.mcp.get(server, ()))


settings = Settings()


def recording_is_on() -> bool:
    return os.environ.get("DEJARUN_RECORD", "").lower() not in ("0", "false", "no", "off")


def configure(
    *,
    traces: str | os.PathLike[str] | None = None,
    retention: str | timedelta | None = None,
    redact: Redaction | None = None,
    max_bytes: int | None = None,
    max_disk: int | str | None = None,
    sample: float | None = None,
    release: str | None = None,
    mcp: Mapping[str, Mapping[str, Iterable[str]]] | None = None,
    ignore_http: str | Iterable[str] | None = None,
    model_endpoints: str | Iterable[str] | None = None,
    allow_hosted_tools: str | Iterable[str] | None = None,
) -> None:
    """Change the given settings for runs that start from now on. The others stay."""
    given = {key: value for key, value in locals().items() if value is not None}
    vars(settings).update({key: _parsed(key, value) for key, value in given.items()})
    if traces is not None:
        settings._fixed = None


def _parsed(key: str, value: object) -> object:
    try:
        return _PARSERS[key](value)
    except (ValueError, ConfigError) as error:
        raise ConfigError(f"configure: {key}: {error}") from None


def as_tuple(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _max_bytes(given: object) -> int:
    if not isinstance(given, int) or given < 1:
        raise ValueError(f"it is {given!r}. Give a number of bytes.")
    return given


def _share(given: object) -> float:
    text = str(given).strip()
    with suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 <= share <= 1:
            return share
    raise ValueError(f"it is {given!r}. Give a share from 0 to 1, as in 0.05.")


@cache
def _share_from_variable(text: str) -> float:
    try:
        return _share(text.strip() or 1)
    except ValueError as error:
        logging.getLogger("dejarun").warning("DEJARUN_SAMPLE: %s Every run is kept.", error)
        return 1.0


def _patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    patterns = as_tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, str) and each.strip() for each in patterns):
        raise ValueError(f"it is {given!r}. Give a list of texts, none of them empty.")
    return tuple(each.strip() for each in patterns)


def _requests(given: str | Iterable[str]) -> tuple[str, ...]:
    for pattern in (patterns := _patterns(given)):
        check_pattern(pattern)
    return patterns


def _redaction(given: Redaction) -> Redaction:
    if not isinstance(given, Mapping) or set(given) - {"fields", "patterns", "allow", "personal"}:
        raise ValueError(
            'it takes a dict of lists, with the keys "fields", "patterns" and "allow", and '
            '"personal": False. The default rules always apply.'
        )
    if not isinstance(given.get("personal", False), bool):
        raise ValueError(f'"personal" is {given["personal"]!r}. Give True or False.')
    copy = {key: each if key == "personal" else as_tuple(each) for key, each in given.items()}
    rules_from(copy)  # a bad pattern is refused now, not in the middle of a run
    return copy


def _reads(server: str, given: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    if not isinstance(given, Mapping) or set(given) - {"read"}:
        raise ValueError(
            f'it names the reads of a server, as in {{"{server}": {{"read": ["get_*"]}}}}. '
            "All its other tools are writes."
        )
    return as_tuple(given.get("read", ()))


_PARSERS: dict[str, Callable[[Any], object]] = {
    "traces": lambda given: checked_url(given) if is_url(given) else os.fspath(given),
    "retention": parse_duration,
    "redact": _redaction,
    "max_bytes": _max_bytes,
    "max_disk": parse_size,
    "sample": _share,
    "release": str,
    "ignore_http": _requests,
    "model_endpoints": _patterns,
    "allow_hosted_tools": _patterns,
    "mcp": lambda given: {name: _reads(name, given[name]) for name in given},
}
