"""Parses and formats durations such as "30s"."""

import re
from datetime import timedelta

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w wk week weeks",
        31536000: "y yr year years",
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"\s*(\d{1,12}(?:\.\d+)?)\s*([a-z]+)\s*(?:,\s*)?(?:and\s+)?")
_MONTHS = re.compile(r"\d\s*(M|(?i:mos?|mons?|mths?|months?))(?![A-Za-z])")
_LONGEST = 100 * _UNITS["y"]


def parse_duration(value: object) -> timedelta:
    """Parse a duration such as "30s", or raise ValueError.

    A bare number is refused: 30 could be seconds or days.
    """
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif months := _MONTHS.search(str(value)):
        why = "M could be minutes or months" if months[1] == "M" else "months differ in length"
        raise ValueError(f'"{value}" is ambiguous: {why}. Give days (180d), or minutes (6m).')
    else:
        text, seconds, position = str(value).lower(), 0.0, 0
        while (part := _PART.match(text, position)) and part[2] in _UNITS:
            seconds += float(part[1]) * _UNITS[part[2]]
            position = part.end()
        if not text or position < len(text):
            raise ValueError(
                f'"{value}" is not a duration. Give a number and a unit: 90s, 1h30m or 7 days.'
            )
    if not 0 < seconds <= _LONGEST:
        raise ValueError(f'"{value}" is out of range. Give more than zero and at most 100 years.')
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    """Format a duration in its two largest units: 1d2h, 1m30s, 250ms."""
    seconds = duration.total_seconds()
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    rest, parts = round(seconds), list[str]()
    for unit in "dhms":
        count, rest = divmod(rest, int(_UNITS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def format_ms(ms: float) -> str:
    """Format milliseconds from a trace, which may be out of range."""
    return format_duration(timedelta(milliseconds=min(max(0, ms), 1e12)))
