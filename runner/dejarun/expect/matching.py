"""Whether a call or a text fits a pattern. Redaction can leave that open."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import IntEnum
from typing import Any
from unicodedata import normalize

from dejarun.expect.observation import ObservedCall
from dejarun.redaction.stand_ins import IN_TEXT as STAND_IN
from dejarun.text import composed
from dejarun.trace.view.plain import Unordered

Redact = Callable[[Any], Any]

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


class Fit(IntEnum):
    """Whether something matches a pattern."""

    NO = 0
    MAYBE = 1  # a stand-in is where the answer would be
    YES = 2


def call_fit(pattern: dict[str, Any], call: ObservedCall, redact: Redact) -> Fit:
    if pattern.get("tool") and not call.is_to(pattern["tool"]):
        return Fit.NO
    if not (wanted := pattern.get("args")):
        return Fit.YES
    if call.asked is not None and value_fit(wanted, call.asked) is Fit.YES:
        return Fit.YES  # a tool may bind them otherwise, as **kwargs does
    fit = value_fit(wanted, call.args)
    if fit is Fit.MAYBE and value_fit(redact(wanted), call.args) is Fit.YES:
        return Fit.YES
    if fit is Fit.NO and call.source == "asked" and isinstance(call.args, dict):
        # The tool's defaults would have filled in the rest.
        names = set(map(composed, call.args))
        given = {key: value for key, value in wanted.items() if composed(key) in names}
        return min(Fit.MAYBE, value_fit(given, call.args)) if given else Fit.NO
    return fit


def phrase_fit(phrase: dict[str, str], texts: Iterable[str], redact: Redact) -> Fit:
    text = "\n".join(texts)
    if regex := phrase.get("regex"):
        found = re.search(composed(regex), composed(text)) is not None
    else:
        found = _loose(phrase["text"]) in _loose(text)
    if found:
        return Fit.YES
    stand_ins = {match[0] for match in STAND_IN.finditer(text)}
    if not stand_ins:
        return Fit.NO
    written = regex or phrase["text"]
    forms = () if regex else dict.fromkeys(normalize(form, written) for form in ("NFC", "NFD"))
    if hidden := [redacted for form in forms if (redacted := redact(form)) != form]:
        return Fit.YES if any(_loose(each) in _loose(text) for each in hidden) else Fit.MAYBE
    if _names_stand_ins_only(written):
        return Fit.NO
    return Fit.MAYBE if any(_could_hide(each, written) for each in stand_ins) else Fit.NO


def _names_stand_ins_only(text: str) -> bool:
    rest, count = STAND_IN.subn("", text)
    return count > 0 and "@" not in rest


def _could_hide(stand_in: str, written: str) -> bool:
    if "@" in stand_in:
        return re.search(r"@|\w\\?\.[A-Za-z]{2}", written) is not None
    if re.fullmatch(r"[\d -]+", stand_in):
        return re.search(r"\d|\\d", written) is not None
    return re.search(r"\d|^\S+$", written) is not None


def _loose(text: str) -> str:
    return " ".join(composed(composed(text).casefold()).replace("\u2019", "'").split())


def value_fit(wanted: Any, found: Any) -> Fit:
    """Mappings match as subsets, and lists item by item."""
    if isinstance(found, dict):
        if isinstance(wanted, dict):
            return min((_entry_fit(*entry, found) for entry in wanted.items()), default=Fit.YES)
        # An enum, URL or secret string is recorded as an object with one field.
        is_wrapper = len(found) == 1 and found.keys() <= {"value", "text", "secret"}
        return value_fit(wanted, *found.values()) if is_wrapper else Fit.NO
    if isinstance(found, list):
        if not isinstance(wanted, list) or len(wanted) != len(found):
            return Fit.NO
        if isinstance(found, Unordered):
            fits = (max(value_fit(item, other) for other in found) for item in wanted)
            return min(fits, default=Fit.YES)
        return min(map(value_fit, wanted, found), default=Fit.YES)
    if _same_scalar(wanted, found):
        return Fit.YES
    hidden = isinstance(found, str | int) and _may_stand_for(str(found), wanted)
    return Fit.MAYBE if hidden else Fit.NO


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


def _entry_fit(key: str, wanted: Any, found: dict[str, Any]) -> Fit:
    if key in found:
        return value_fit(wanted, found[key])
    for name in found:
        if _same_scalar(key, name):
            return value_fit(wanted, found[name])
    hidden = (value_fit(wanted, found[name]) for name in found if _may_stand_for(name, key))
    return min(Fit.MAYBE, max(hidden, default=Fit.NO))


def _may_stand_for(found: str, wanted: Any) -> bool:
    stand_ins = list(STAND_IN.finditer(found := composed(found)))
    if not stand_ins or wanted is None or _names_stand_ins_only(text := composed(str(wanted))):
        return False
    before, after = found[: stand_ins[0].start()], found[stand_ins[-1].end() :]
    is_address = any("@" in each[0] for each in stand_ins)
    return text.startswith(before) and text.endswith(after) and (not is_address or "@" in text)
