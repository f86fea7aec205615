"""Telling keys that are data (ids, dates) from keys that are field names."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

_LONGEST_NAME = 100
_CERTAIN = re.compile(
    r"""
      [-+#]?\d[\d\W_TZWQ]*                      # numbers, dates, times, versions
    | v?\d+\.\d+[\w.+-]*
    | (?=.*\d)[0-9a-fA-F-]{8,}                  # hashes and UUIDs
    | .*\d{4}-\d\d-\d\d.*
    | (?:\d\d?[ -])?[A-Z][a-z]{2,8}[ -](?:\d\d?,?[ -])?\d{4}
    | [^@]+@.+\..+ | \w+://.+ | /.+
    """,
    re.VERBOSE,
)
_RANDOM = re.compile(r"(?:[a-z]{1,8}_){0,2}(?P<tail>[A-Za-z0-9]{12,})")
_WORD = re.compile(r"[a-z]{3}")
_LETTER_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")
# Field names that happen to hold a number: line1, sha256, p99, change_24h, 48x48.
_NUMBERED_NAME = re.compile(
    r"""
      (?:.*[_-])?
      (?:(?:address|addr|line|street|phone|sha|md|crc|ipv|iso|utf|base|http|tls|oauth|alpha|level
           |tier|top|last|load|avg|option|field|col|column|ec|pm|co|no|so)[_-]?\d[\d_]*
        | q[1-4] | [hopsvxyz]\d\d?
        | \d+(?:[smhdwyxp]|ms|min|xx|x\d+))
    | addressLine\d
    """,
    re.VERBOSE,
)
_CURRENCY = re.compile(
    "USD|EUR|JPY|GBP|CNY|AUD|CAD|CHF|HKD|SGD|SEK|KRW|NOK|NZD|INR|MXN|TWD|ZAR|BRL|DKK|PLN|THB|ILS"
    "|IDR|CZK|AED|TRY|HUF|CLP|SAR|PHP|MYR|COP|RUB|RON|BTC|ETH"
)


def data_keys(objects: list[dict[str, Any]], keys: Iterable[str]) -> set[str]:
    """The keys that name entries of a map and not fields, in the objects found at one path."""
    keys = set(keys)
    certain = set(filter(is_id, keys))
    rest = keys - certain
    if not rest:
        return certain
    values = [value for item in objects for key, value in item.items() if key in keys]
    if len({_kind(value) for value in values if value is not None}) > 1:
        return certain
    if all(map(_may_be_id, rest)) or _are_currencies(keys) or _is_scattered(objects, keys):
        return keys
    return certain


@lru_cache(maxsize=4096)
def is_id(key: str) -> bool:
    if len(key) > _LONGEST_NAME or _CERTAIN.fullmatch(key):
        return True
    found = _RANDOM.fullmatch(key)
    # Words make long runs of one case. Random characters do not.
    return found is not None and len(_LETTER_RUN.findall(found["tail"])) * 2.4 > len(found["tail"])


def _may_be_id(key: str) -> bool:
    name = key.lower() if re.fullmatch(r"[A-Z_]+\d\d?", key) else key  # ADDR1, but not SO-1001
    if not any(map(str.isdigit, key)) or _NUMBERED_NAME.fullmatch(name):
        return False
    return key[-1].isdigit() or not _WORD.search(key) or bool(re.search(r"\d{3}", key))


def _are_currencies(keys: set[str]) -> bool:
    """Whether the keys are currency codes, which are ids though they look like QTY or VAT."""
    known = sum(bool(_CURRENCY.fullmatch(key)) for key in keys)
    is_table = len(keys) >= 3 and all(len(key) <= 4 and key.isupper() for key in keys)
    return is_table and 2 * known > min(len(keys), 20)


def _is_scattered(objects: list[dict[str, Any]], keys: set[str]) -> bool:
    """Whether each object has its own few keys, as a package's dependencies do."""
    filled = [item for item in objects if item]
    if len(filled) < 3 or keys.intersection(*filled):
        return False
    return len(keys) >= 2 * sum(map(len, filled)) / len(filled)


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)
