"""The values that take a secret's place: numbered, and in the secret's own format."""

import re
from datetime import date, timedelta
from typing import Literal

from msgspec import Struct

Kind = Literal["email", "secret", "number", "card", "date"]

PATTERN = (
    r"(?i:user(?P<email>\d{1,9})(?:@|%(?:25)*40|\\+u0040|&#(?:0?64|x40);)redacted\.example)"
    r"|(?i:redacted-(?P<secret>\d{1,9})-secret)"
    r"|98900989(?P<number>\d{6})"
    r"|4000[ -]?0098[ -]?9(?P<card>\d{3}[ -]?\d{3})\d"
    r"|(?<![\d-])(?P<date>10[1-9]\d-[01]\d-[0-3]\d)(?![\d-])"
)
IN_TEXT = re.compile(PATTERN)
IN_BYTES = re.compile(PATTERN.encode())
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")  # with its own digits summed
_SIGNS = (b"edacted", b"REDACTED", b"0098")
_DATE_SIGN = re.compile(rb"-(?<=10[1-9]\d-)[01]\d-")
_FIRST_DATE = date(1010, 1, 1)
MOST_DATES = (date(1099, 12, 31) - _FIRST_DATE).days
_HIDDEN = re.compile(
    rb"(?:[\w.-]+=)?(?:%s)(?:; ?[\w.-]+(?:=[^;]*)?)*" % PATTERN.encode(), re.DOTALL
)


class StandIn(Struct, frozen=True, gc=False):
    """What takes one secret's place. As a string, its plain spelling."""

    kind: Kind
    number: int

    def __str__(self) -> str:
        if self.kind == "email":
            return f"user{self.number}@redacted.example"
        if self.kind == "secret":
            return f"redacted-{self.number}-secret"
        if self.kind == "number":
            return f"98900989{self.number:06}"
        if self.kind == "date":
            return str(_FIRST_DATE + timedelta(self.number - 1))
        digits = f"400000989{self.number:06}"
        return f"{digits}{-luhn_sum(digits + '0') % 10}"


def luhn_sum(digits: str) -> int:
    data = digits.encode()
    return sum(data[-2::-2].translate(_DOUBLED) + data[::-2]) - len(data) * ord("0")


def from_match(match: re.Match[str]) -> StandIn:
    kind: Kind = match.lastgroup  # type: ignore[assignment]
    if kind == "date":
        year, month, day = map(int, match[kind].split("-"))  # it may be no date at all
        return StandIn(kind, (date(year, min(max(month, 1), 12), 1) - _FIRST_DATE).days + day)
    return StandIn(kind, int(match[kind].replace(" ", "").replace("-", "")))


def spelled_as(match: re.Match[str], other: StandIn) -> str:
    """Another stand-in of the same kind, with this one's escapes and gaps."""
    if other.kind == "email":
        return f"user{other.number}{match.string[match.end('email') : match.end()]}"
    if other.kind == "card":
        digits = iter(str(other))
        return re.sub(r"\d", lambda _: next(digits), match[0])
    return str(other)


def may_hold(data: bytes) -> bool:
    if _SIGNS[0] in data or _SIGNS[1] in data or _SIGNS[2] in data:
        return True
    return _DATE_SIGN.search(data) is not None


def is_hidden(value: bytes) -> bool:
    """A stand-in, or a cookie that leads with one."""
    return bool(_HIDDEN.fullmatch(value))


def stand_ins_in(data: bytes) -> list[StandIn]:
    if not may_hold(data):
        return []
    return [from_match(match) for match in IN_TEXT.finditer(data.decode(errors="replace"))]
