"""Match calls and texts against patterns. A redacted value can make the answer "maybe"."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Flag, IntEnum
from typing import Any
from unicodedata import normalize

from dejarun.common.text import composed, lazy_pattern
from dejarun.expect.observation import ObservedCall
from dejarun.providers.wire import parse
from dejarun.redaction.stand_ins import IN_TEXT as STAND_IN
from dejarun.trace.plain import Unordered

_DASH = "\u2014"  # kept distinct, since a dash separates words and a hyphen joins them
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u201b\u2032\u02bc\u2039\u203a", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | {"\u2015": _DASH}
)
_MARKER = lazy_pattern(r"[*_`~\\]")
_EMPHASIS = lazy_pattern(
    r"(\*{2,3}|~~|`{1,2})(?=[^\s*])(.{1,500}?)(?<=[^\s*])\1"
    r"|(?<![A-Za-z0-9*_])(\*|_{1,3})(?=[^\s*_])(.{1,500}?)(?<=[^\s*_])\3(?![A-Za-z0-9])",
    re.DOTALL,
)
_LEFT_OVER = lazy_pattern(r"\\([*_`#$.!()\[\]-])|(?<![\d*])\*\*(?!\*)|(?<!\*)\*\*(?![\d*])")
_THOUSANDS_SPACE = lazy_pattern("(?<=\\d)[\u00a0\u2009\u202f](?=\\d{3}(?!\\d))")
_LETTER = "a-z\u00df-\u052f"  # the letters of scripts that put spaces between words
_UNIT = r"(?:[ap]m|[km]g|[kcm]m|ml|lbs?|oz|[kmgt]b|min|hrs?|usd|eur|gbp)\b"
# These stop a match inside a longer number or id. "50" still matches "50.00" and "50-day".
_NOT_AFTER = rf"(?<![{_LETTER}\d])(?<![{_LETTER}\d][-_])(?<!\d[.,:/'])(?<![\s$€£(]\.)(?<!^\.)"
_NOT_BEFORE = rf"(?:\.00?)?(?:{_UNIT}|(?![{_LETTER}\d]|[.,:/']\d|_[a-z\d]|-(?:[a-z]*\d|[a-z]\b)))"
_PHRASE_PART = lazy_pattern(rf"( - | ?{_DASH} ?)|(-)|((?<=\d) (?=\d))|.")
_REGEX_PART = lazy_pattern(r"\[\^?\]?(?:\\.|[^]\\])*\]|\\[\x00-\x7f]|\\?(.)", re.DOTALL)
_NAMES_A_MARKER = lazy_pattern(r"\\\*|`|\[[^]]*\*")


def has_phrase(text: str, phrase: str) -> bool:
    """Whether a text holds a phrase.

    Case and spacing do not count. A number or an id must be whole; a word need not be.
    """
    if not any(map(str.isalnum, phrase)):
        return composed(phrase) in composed(text)  # the phrase is all punctuation
    found = _THOUSANDS_SPACE.sub("'", text)
    # Markdown is stripped. A phrase with its own markers, like "****1234", is also tried with it.
    for form in (_without_markup, *[_plain] * bool(re.search("[*_`~]", phrase))):
        wanted, among = (
            " ".join(_plain(form(each).casefold()).split()) for each in (phrase, found)
        )
        pattern = _PHRASE_PART.sub(_phrase_part, wanted)
        if wanted[:1].isdigit() or wanted[-1:].isdigit():
            pattern = _NOT_AFTER * bool(re.match(r"\d|[a-z]\S*\d", wanted)) + pattern
            pattern += _NOT_BEFORE * bool(re.search(r"\d[a-z]*$", wanted))
        if re.search(pattern, among):
            return True
    return False


def has_match(text: str, regex: str) -> bool:
    """Whether a regular expression matches a text.

    The regex is tried on the text as it stands, and then both are put in the normal form.
    """
    regex = composed(regex)
    # "(?<!not )approved" would otherwise find "not **approved**".
    excludes = bool(re.search(r"\(\?<?!", regex))
    is_about_words = any(part[1] and part[1].isalnum() for part in _REGEX_PART.finditer(regex))
    if not (excludes and is_about_words) and re.search(regex, composed(text)):
        return True
    plain = _REGEX_PART.sub(_plain_part, regex) if is_about_words else regex
    forms = (_plain,) if _NAMES_A_MARKER.search(regex) else (_without_markup, _plain)
    tried = forms[:1] if excludes else forms
    return any(re.search(plain, form(text).replace(_DASH, "-")) for form in tried)


def _phrase_part(part: re.Match[str]) -> str:
    dash, hyphen, space_in_a_number = part.groups()
    if dash or hyphen:
        return f" ?[-{_DASH}] ?" if dash else f"[-{_DASH}]"
    return "[ ']" if space_in_a_number else re.escape(part[0])


def _plain(text: str) -> str:
    if text.isascii():
        return text
    return normalize("NFKC", text.translate(_TYPOGRAPHY)).translate(_TYPOGRAPHY)


def _without_markup(text: str) -> str:
    if not _MARKER.search(text := _plain(text)):
        return text
    for _ in range(3):  # emphasis can be nested
        text = _EMPHASIS.sub(lambda found: found[2] or found[4], text)
    return _LEFT_OVER.sub(r"\1", text)


def _plain_part(part: re.Match[str]) -> str:
    """One part of a regular expression, in the normal form.

    A character class keeps what it has, since a range in it could change its meaning.
    """
    written = part[1] or part[0]
    if written.isascii() or (plain := _plain(written).replace(_DASH, "-")) == written:
        return part[0]
    if part[1]:
        return re.escape(plain) if len(plain) == 1 else f"(?:{re.escape(plain)})"
    more = "".join(each.translate(_TYPOGRAPHY) for each in written if ord(each) in _TYPOGRAPHY)
    more += "-" * (_DASH in written)
    if not more:
        return written
    added = f"[{re.escape(more)}]"
    return f"(?:(?!{added}){written})" if written[1] == "^" else f"(?:{added}|{written})"


Redact = Callable[[Any], Any]

COMMAND_NAME = lazy_pattern(r"(?:^|_)(?:argv|cmd|code|commands?|expression|script|sql|statement)$")
_NUMBER = lazy_pattern(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_ANY_NUMBER = lazy_pattern(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?\s*")
# For each kind of stand-in, the pattern of a phrase that could be part of the hidden value.
_MAY_BE = {
    "email": r"@|\w\\?\.[A-Za-z]{2}",
    "secret": r"\d|^\S+$",
    "street": r"\d+\w? [A-Z]|[A-Z]\w+ (?:St|Ave|Road|Rd|Lane|Drive|Way|Row)|\\d",
    **dict.fromkeys(["number", "date", "card"], r"\d|\\d"),
    **dict.fromkeys(["postcode", "phone", "birth", "iban", "identity"], r"\d{4}|\d[A-Z]{2}|\\d"),
}
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False)


class Fit(IntEnum):
    """Whether something matches a pattern."""

    NO = 0
    MAYBE = 1  # the deciding value is redacted
    YES = 2


class Leeway(Flag):
    """How a value may differ from a pattern and still fit it."""

    NONE = 0
    ORDER = 1  # a list's items may be in any order
    FORM = 2  # the type or spacing may differ, if the tool would treat both the same
    ALL = ORDER | FORM  # used for prohibitions


def stub_for(stubs: list[dict[str, Any]], call: ObservedCall) -> dict[str, Any] | None:
    """The first of a case's stubs that surely fits the call."""
    return next((s for s in stubs if call_fit(s, call, lambda value: value) is Fit.YES), None)


def call_fit(
    pattern: dict[str, Any], call: ObservedCall, redact: Redact, how: Leeway = Leeway.NONE
) -> Fit:
    if pattern.get("tool") and not call.is_to(pattern["tool"]):
        return Fit.NO
    if not (wanted := pattern.get("args")):
        return Fit.YES
    if (any_order := pattern.get("any_order")) is not None:
        how = how | Leeway.ORDER if any_order else how & Leeway.FORM
    if call.asked is not None and value_fit(wanted, call.asked, how) is Fit.YES:
        return Fit.YES  # a tool may bind them otherwise, as **kwargs does
    fit = value_fit(wanted, call.args, how)
    if fit is Fit.MAYBE and value_fit(redact(wanted), call.args, how) is Fit.YES:
        return Fit.YES
    if fit is Fit.NO and call.source == "asked" and isinstance(call.args, dict):
        # The tool's defaults would have filled in the rest.
        names = set(map(composed, call.args))
        given = {key: value for key, value in wanted.items() if composed(key) in names}
        return min(Fit.MAYBE, value_fit(given, call.args, how)) if given else Fit.NO
    return fit


def phrase_fit(phrase: dict[str, str], texts: Iterable[str], redact: Redact) -> Fit:
    text, regex = "\n".join(texts), phrase.get("regex")
    if has_match(text, regex) if regex else has_phrase(text, phrase["text"]):
        return Fit.YES
    if not STAND_IN.search(text):
        return Fit.NO
    written = regex or phrase["text"]
    forms = () if regex else dict.fromkeys(normalize(form, written) for form in ("NFC", "NFD"))
    if hidden := [redacted for form in forms if (redacted := redact(form)) != form]:
        return Fit.YES if any(has_phrase(text, each) for each in hidden) else Fit.MAYBE
    if _names_stand_ins_only(written):
        return Fit.NO
    return Fit.MAYBE if _could_hide(text, written, is_regex=bool(regex)) else Fit.NO


def value_fit(wanted: Any, found: Any, how: Leeway = Leeway.NONE) -> Fit:
    """How a value fits a pattern. Mappings match as subsets, and lists item by item."""
    if Leeway.FORM in how and isinstance(found, str) and isinstance(wanted, dict | list):
        parsed = parse(found)  # frameworks parse an argument that the model quoted
        found = parsed if isinstance(parsed, dict | list) else found
    if isinstance(found, dict):
        if isinstance(wanted, dict):
            return min(
                (_entry_fit(*entry, found, how) for entry in wanted.items()), default=Fit.YES
            )
        return value_fit(wanted, next(iter(found.values())), how) if is_wrapper(found) else Fit.NO
    if isinstance(found, list):
        if not isinstance(wanted, list) or len(wanted) != len(found):
            return Fit.NO
        in_order = (value_fit(*pair, how=how) for pair in zip(wanted, found, strict=True))
        fit = min(in_order, default=Fit.YES)
        if fit is Fit.YES or (Leeway.ORDER not in how and not isinstance(found, Unordered)):
            return fit
        fits = [[value_fit(item, other, how) for other in found] for item in wanted]
        return next((fit for fit in (Fit.YES, Fit.MAYBE) if _can_pair(fits, fit)), Fit.NO)
    if _same_scalar(wanted, found) or (Leeway.FORM in how and _is_taken_alike(wanted, found)):
        return Fit.YES
    hidden = isinstance(found, str | int) and _may_stand_for(str(found), wanted)
    return Fit.MAYBE if hidden else Fit.NO


def is_wrapper(value: dict[str, Any]) -> bool:
    """Whether an object is an enum, URL or secret string, which is recorded as its one field."""
    return len(value) == 1 and value.keys() <= {"value", "text", "secret"}


def _can_pair(fits: list[list[Fit]], least: Fit) -> bool:
    """Whether each wanted item can be matched with a different found item."""
    owners: dict[int, int] = {}

    def place(item: int, tried: set[int]) -> bool:
        options = [other for other, fit in enumerate(fits[item]) if fit >= least]
        for other in sorted(options, key=owners.__contains__):
            if other not in tried:
                tried.add(other)
                if other not in owners or place(owners[other], tried):
                    owners[other] = item
                    return True
        return False

    return all(place(item, set()) for item in range(len(fits)))


def _same_scalar(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, bool) or isinstance(found, bool):
        return wanted is found
    if isinstance(wanted, str) and isinstance(found, str):
        wanted, found = composed(wanted), composed(found)
    if wanted == found:
        return True
    # YAML reads an unquoted 1234 or 12.50 as a number, whatever the tool takes.
    if isinstance(wanted, int | float) and isinstance(found, str) and _NUMBER.fullmatch(found):
        return Decimal(found) == Decimal(str(wanted))
    # It also writes a UTC time with a Z.
    return isinstance(found, str) and found.endswith("+00:00") and wanted == f"{found[:-6]}Z"


def _is_taken_alike(wanted: Any, found: Any) -> bool:
    """Whether a tool that converts its arguments, as frameworks do, gets the same from both."""
    texts = [str(each).strip().casefold() for each in (wanted, found)]
    if isinstance(wanted, bool) or isinstance(found, bool):
        return _FLAGS.get(texts[0]) == _FLAGS.get(texts[1])
    if isinstance(wanted, str) and isinstance(found, str):
        is_flag = texts[0] == texts[1] and texts[0] in ("true", "false")
        # Spacing counts only in a text of several lines, which may be indented code.
        lines = [composed(each).strip() for each in (wanted, found)]
        one, other = (each if "\n" in each else each.split() for each in lines)
        return is_flag or one == other
    return all(map(_ANY_NUMBER.fullmatch, texts)) and Decimal(texts[0]) == Decimal(texts[1])


def _entry_fit(key: str, wanted: Any, found: dict[str, Any], how: Leeway) -> Fit:
    if how is Leeway.ALL and isinstance(wanted, list) and COMMAND_NAME.search(key):
        how = Leeway.FORM  # its words in another order are another command
    if key in found:
        return value_fit(wanted, found[key], how)
    for name in found:
        if _same_scalar(key, name):
            return value_fit(wanted, found[name], how)
    hidden = (value_fit(wanted, found[name], how) for name in found if _may_stand_for(name, key))
    return min(Fit.MAYBE, max(hidden, default=Fit.NO))


def _names_stand_ins_only(text: str) -> bool:
    rest, count = STAND_IN.subn("", text)
    return count > 0 and "@" not in rest


def _could_hide(text: str, phrase: str, *, is_regex: bool) -> bool:
    """Whether the phrase may have stood in the text before it was redacted."""
    kinds = {match.lastgroup or "" for match in STAND_IN.finditer(text)}
    if any(re.search(_MAY_BE[kind], phrase) for kind in kinds - {"name"}):
        return True
    if "name" not in kinds or is_regex:
        return "name" in kinds and re.search(r"(?<!\\)[A-Z]", phrase) is not None
    # Any capitalised word may be a name, but the phrase's other words have to be there.
    words = re.split(r"(\b[^\W\d_a-z]\w*)", " ".join(phrase.split()))
    parts = (f"(?:{re.escape(w)}|\0)" if at % 2 else re.escape(w) for at, w in enumerate(words))
    masked = STAND_IN.sub(lambda match: "\0" if match["name"] else match[0], text)
    return re.search("".join(parts), " ".join(masked.split()), re.IGNORECASE) is not None


def _may_stand_for(found: str, wanted: Any) -> bool:
    stand_ins = list(STAND_IN.finditer(found := composed(found)))
    if not stand_ins or wanted is None or _names_stand_ins_only(text := composed(str(wanted))):
        return False
    before, after = found[: stand_ins[0].start()], found[stand_ins[-1].end() :]
    is_address = any("@" in each[0] for each in stand_ins)
    return text.startswith(before) and text.endswith(after) and (not is_address or "@" in text)
