"""Stand-ins are numbered values that replace hidden ones, and have the same form.

Each is drawn from a range that real data leaves empty, so its text alone shows what it is.
"""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Literal

from msgspec import Struct

from dejarun.common.text import lazy_pattern
from dejarun.redaction.patterns import compiled

Kind = Literal[
    "secret", "number", "date", "email", "card",
    "name", "street", "postcode", "phone", "birth", "iban", "identity",
]  # fmt: skip

SECRETS = ("secret", "number", "date")  # the kinds that say nothing of their value's form
MONTHS = re.findall(
    r"\w+", "January February March April May June July August September October November December"
)
_STARTS = re.findall("...", "belcaldarfengalhaljorkellormarnorperrosseltamvalwenyarzelcordelkarmel")
_MIDDLES = re.findall("..", "adelimorunesotib")
_ENDS = ("avrin", "ondrel", "ivesk", "uzane")
_NAMES = [_STARTS[n % 23] + _ENDS[n % 4] for n in range(23 * 4)]  # neighbours share neither part
_FIRST_DATE = date(1010, 1, 1)
_SPACE = r"(?: |\+|%20)"
_MONTH = f"(?:{'|'.join(MONTHS)})"

PATTERN = (
    r"(?i:user(?P<email>\d{1,9})(?:@|%(?:25)*40|\\+u0040|&#(?:0?64|x40);)redacted\.example)"
    r"|(?i:redacted-(?P<secret>\d{1,9})-secret)"
    r"|98900989(?P<number>\d{6})"
    r"|4000[ .-]?0098[ .-]?9(?P<card>\d{3}[ .-]?\d{3})\d"
    r"|(?<![\d-])(?P<date>10[1-9]\d-[01]\d-[0-3]\d)(?![\d-])"
    rf"|(?i:(?P<name>(?:{'|'.join(_STARTS)})(?:{'|'.join(_MIDDLES)}){{0,8}}(?:{'|'.join(_ENDS)})))"
    rf"|(?i:(?P<street>[1-9]\d{{0,8}}){_SPACE}wexmarrow{_SPACE}lane)"
    r"|(?P<postcode>(?:(?<![\w./-])|(?<=\\n))099(?!00)\d\d(?![\w/]|[.-]\d)|ZZ\d\d ?9ZZ)"
    r"|(?:(?:\+|%2B)?1[ .-]?)?(?:\(989\) ?|989[ .-]?)555[ .-]?(?P<phone>\d{4})"
    r"|(?P<birth>1911-[01]\d-[01]\d|[01]\d[/.-][01]\d[/.-]1911"
    rf"|1?\d {_MONTH} 1911|{_MONTH} 1?\d, 1911)"
    r"|DE\d\d ?0000 ?0989 ?(?P<iban>\d{4} ?\d{4} ?\d\d)"
    r"|(?:989-00-|(?<!\d)98900|ZX989)(?P<identity>\d{4})(?!\d)"
)
IN_TEXT = lazy_pattern(PATTERN)
IN_BYTES = lazy_pattern(PATTERN.encode())
# Each stand-in holds one of these, which are many times faster to search for.
_SIGNS = (
    rf"(?i:redacted|wexmarrow|{'|'.join(_ENDS)})|0098|989\)?[ .-]?(?:555|00)|0989|ZX989|9ZZ|1911"
    r"|10[1-9]\d-[01]\d-|099\d\d"
)
_REACH = 48  # the most bytes of a stand-in on either side of its sign
# How many of each kind there are. Further values get a plain secret's stand-in.
MOST: dict[Kind, int] = {
    "date": 32871,
    "postcode": 99,
    "phone": 9999,
    "birth": 144,
    "identity": 9999,
}
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")  # Luhn's doubled digits
_HIDDEN = lazy_pattern(
    rb"(?:[\w.-]+=)?(?:%s)(?:; ?[\w.-]+(?:=[^;]*)?)*" % PATTERN.encode(), re.DOTALL
)
_AT_SIGN = lazy_pattern(r"@|%(?:25)*40|\\+u0040|&#(?:0?64|x40);")


class StandIn(Struct, frozen=True, gc=False):
    """The replacement for one hidden value. `str()` gives its plainest spelling."""

    kind: Kind
    number: int

    def __str__(self) -> str:
        return self.spelled_as("")

    def spelled_as(self, like: str) -> str:
        """Spell this stand-in with the case, gaps and escapes of `like`, a value of its kind."""
        number = self.number
        match self.kind:
            case "email":
                sign = None if "@" in like else _AT_SIGN.search(like)
                return f"user{number}{sign[0] if sign else '@'}redacted.example"
            case "secret":
                return f"redacted-{number}-secret"
            case "number":
                return f"98900989{number:06}"
            case "date":
                return str(_FIRST_DATE + timedelta(number - 1))
            case "card":
                digits = f"400000989{number:06}"
                return _in_fours(f"{digits}{-luhn_sum(digits + '0') % 10}", _gap(like))
            case "name":
                return _in_case(_name(number), like)
            case "street":
                space = re.search(_SPACE, like)
                street = _in_case(f"{number} Wexmarrow Lane", like)
                return street.replace(" ", space[0]) if space and " " not in like else street
            case "postcode":  # a lower range would hold more zero-padded ids
                has_letters = re.search("[A-Za-z]", like)
                return f"ZZ{number:02}{_gap(like)}9ZZ" if has_letters else f"099{number:02}"
            case "phone":
                return _phone(number, like)
            case "birth":
                return _birth(number, like)
            case "iban":
                account = f"00000989{number:010}"
                return _in_fours(f"DE{98 - int(account + '131400') % 97:02}{account}", _gap(like))
        start = "98900" if like.isdigit() else "989-00-" if like[:1].isdigit() else "ZX989"
        return f"{start}{number:04}"


def luhn_sum(digits: str) -> int:
    data = digits.encode()
    return sum(data[-2::-2].translate(_DOUBLED) + data[::-2]) - len(data) * ord("0")


def _gap(like: str) -> str:
    found = re.search(r"[ .-]|\s|\\", like)
    return "" if not found else found[0] if found[0] in ".-" else " "


def _in_fours(text: str, gap: str) -> str:
    return gap.join(re.findall(".{1,4}", text))


def _in_case(text: str, like: str) -> str:
    like = re.sub(r"\\+u\w{4}|%\w\w", "", like)
    return text.upper() if like.isupper() else text.lower() if like.islower() else text


def _name(number: int) -> str:
    rest, at = divmod(number - 1, len(_NAMES))
    middle = ""
    while rest:
        rest, place = divmod(rest - 1, len(_MIDDLES))
        middle = _MIDDLES[place] + middle
    return f"{_NAMES[at][:3]}{middle}{_NAMES[at][3:]}".title()


def _phone(number: int, like: str) -> str:
    plus, gap = re.match(r"\+|%2B|", like)[0], _gap(like[::-1])  # type: ignore[index]
    has_country = plus or sum(map(str.isdigit, like)) > 10
    country = f"{plus}1{_gap(like)}" if has_country else ""
    return f"{country}{'(989) ' if '(' in like else f'989{gap}'}555{gap}{number:04}"


def _birth(number: int, like: str) -> str:
    """A stand-in date of birth. Its day and month are at most 12, so it fits either order."""
    day, month = (part + 1 for part in divmod(number - 1, 12))
    if re.search("[A-Za-z]", like):
        name = MONTHS[month - 1]
        return f"{day} {name} 1911" if like[0].isdigit() else f"{name} {day}, 1911"
    gap = re.match(r"\d\d?([/.-])", like)
    return f"{month:02}{gap[1]}{day:02}{gap[1]}1911" if gap else f"1911-{month:02}-{day:02}"


def from_match(match: re.Match[str]) -> StandIn:
    kind: Kind = match.lastgroup  # type: ignore[assignment]
    text = match[kind].lower()
    if kind == "name":
        end = next(filter(text.endswith, _ENDS))
        rest = 0
        for middle in re.findall("..", text[3 : -len(end)]):
            rest = rest * len(_MIDDLES) + _MIDDLES.index(middle) + 1
        return StandIn(kind, rest * len(_NAMES) + _NAMES.index(text[:3] + end) + 1)
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    if kind == "date":
        year, month, day = numbers  # it may be no date at all
        return StandIn(kind, (date(year, min(max(month, 1), 12), 1) - _FIRST_DATE).days + day)
    if kind == "birth":
        named = [at for at, name in enumerate(MONTHS, 1) if name in match[kind]]
        month, day = named + [number for number in numbers if number != 1911]
        return StandIn(kind, (day - 1) * 12 + month)
    return StandIn(kind, numbers[0] % 100 if kind == "postcode" else int(re.sub(r"\D", "", text)))


def restored(match: re.Match[str], raw: str) -> str:
    """The real value, spelled as the matched stand-in is."""
    stand_in, text = from_match(match), match[0]
    if stand_in.kind in SECRETS or stand_in.kind == "birth" or stand_in.spelled_as(raw) == text:
        return raw
    if stand_in.kind == "email":
        sign = _AT_SIGN.search(text)[0]  # type: ignore[index]
        return (raw.replace("+", "%2B") if "%" in sign else raw).replace("@", sign)
    if stand_in.kind in ("name", "street"):
        space = re.search(_SPACE, text)
        raw = _in_case(raw.title() if raw.islower() or raw.isupper() else raw, text)
        return raw.replace(" ", space[0]) if space else raw
    bare = re.sub(r"\W", "", raw)
    if stand_in.kind in ("card", "iban"):
        return _in_fours(bare, _gap(text))
    return raw if _gap(text) else re.match(r"\+|%2B|", text)[0] + bare  # type: ignore[index]


def may_hold(data: bytes) -> bool:
    return compiled(_SIGNS).search(data) is not None


def is_hidden(value: bytes) -> bool:
    """Whether it is a stand-in, or a cookie that leads with one."""
    return bool(_HIDDEN.fullmatch(value))


def stand_ins_in(data: bytes) -> list[StandIn]:
    return [from_match(match) for match in _matches(data)]


def _matches(data: bytes) -> Iterator[re.Match[str]]:
    text, done = "", 0
    for sign in compiled(_SIGNS).finditer(data):
        start, end = sign.span()
        if start >= done:
            text = text or data.decode("latin-1")
            for match in IN_TEXT.finditer(text, max(done, start - _REACH), end + _REACH):
                if match.start() < end:
                    done = match.end()
                    yield match
                if match.end() >= end:
                    break
