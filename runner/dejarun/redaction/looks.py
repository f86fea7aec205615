"""Tests of what a value looks like: ordinary words, random text, code or a placeholder."""

import re

from dejarun.common.text import lazy_pattern
from dejarun.redaction import names, stand_ins

_SHORT_WORDS = lazy_pattern(rb"(?:[A-Za-z]{1,5}+[ ,.]*+)(?:\b[A-Za-z]{1,5}+[ ,.]*+)*+")
_NO_WORD = lazy_pattern(rb"(?i)\d|^\S{20}|[a-z]{16}|[b-df-hj-np-tv-xz]{6}")
_WORDS = lazy_pattern(
    rb"(?:[!#$^~@&?*%]++(?![A-Za-z0-9])|(?<![A-Za-z0-9])[#$@&*%]|[^A-Za-z0-9!#$^~@&?*%]"
    rb"|(?:\d++|(?:[A-Z]{2,6}(?=[A-Z][a-z]{2})|[A-Z]{2,14}+|[A-Za-z][a-z]{0,17}+)"
    rb"(?:[A-Z][a-z]{1,17}+)*+\d{0,3}+)(?![A-Za-z0-9]))*+"
)
_LOCATION = lazy_pattern(rb"(?:~|\.{0,2})/[A-Za-z]{2,}/|\w+://|[^.]*\.[a-z]{2,4}$")
_MIXED = lazy_pattern(rb"(?=.*\d)(?:(?=.*[a-z]).{10}|(?=.*[A-Z]).{20})|(?:.*?[a-z][A-Z]){5}")
_NO_KEY = lazy_pattern(
    rb"^(?:call|toolu|msg|resp|req|fc|rs|fp|chatcmpl|pyd_ai)[_-]|://|[@\x80-\xff]"
)
_DATE = lazy_pattern(rb"\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]+)?")
_PLACEHOLDER = lazy_pattern(
    rb"\$\{[\w.:?-]+\}|\$?\{\{.*\}\}|\{[a-z_.\[\]'\"!:]*\}|\$[A-Z_]+\d?|\$[a-z_]+|\$\([a-zA-Z_ ].*"
    rb"|%(?:\([a-z_]+\))?[sr]|%[A-Z_]+%|<[A-Za-z _-]+>|\[(?i:redacted|hidden|filtered)\]|!Ref .*"
    rb"|\W{0,3}|[xX.*\s]+|\d\d?|(?i:true|false|null|none|nil|undefined|yes|no|on|off)"
    rb"|0x[\da-fA-F]{40}"  # a blockchain's address, which is public
    rb"|(?i:required|optional|enabled|disabled|missing|invalid|expired"
    rb"|(?:this field |password )?(?:is|must|may not|can.?t|cannot) [a-z ]+\.?)"
)
_CALL = lazy_pattern(
    rb"(?:await |new |not )?[&*$@]?(?P<head>[A-Za-z_][\w.:]*)"
    rb"(?:[(\[].*[)\]](?:\.\w+)*[,;:]?|[(\[](?:.*,)?|\(.*\) .*)"
)
_SENTENCE = lazy_pattern(
    rb"(?i:the|an?|if|is|your|this|optional|required|string|str|used|must|not|see|to|for) .*"
    rb"|.* .*[.:?]"
)


def is_odd(value: bytes) -> bool:
    """Whether it is anything but everyday words."""
    if _SHORT_WORDS.fullmatch(value):  # such as "PhD"
        return False
    return (len(value) > 2 and bool(_NO_WORD.search(value))) or not is_words(value)


def is_words(value: bytes) -> bool:
    """Whether it is made of words and numbers, as a name, a phrase or an expression is."""
    return bool(_WORDS.fullmatch(value))


def is_generated(value: bytes) -> bool:
    """Whether it looks random, or stands in for something that did."""
    if len(value) < 8 or b" " in value:
        return False
    return not (is_words(value) or _LOCATION.match(value)) or value.startswith(b"redacted-")


def is_key(word: bytes) -> bool:
    """Whether a word in prose looks so random that it can hardly be a code, a path or an id."""
    is_name = word.islower() and _is_name(word)
    return (
        bool(_MIXED.match(word)) and not _NO_KEY.search(word) and is_generated(word) and not is_name
    )


def is_date(value: bytes) -> bool:
    return bool(_DATE.fullmatch(value))


def is_placeholder(value: bytes) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value))


def is_call(value: bytes) -> bool:
    found = _CALL.fullmatch(value)
    return bool(found and len(found["head"]) > 1 and _is_name(found["head"]))


def _is_name(value: bytes) -> bool:
    """Whether it is words with a number or two between them, as `b64encode` is."""
    return is_words(re.sub(rb"\d+", b"_", value, count=2))


def is_sentence(value: bytes) -> bool:
    return is_words(value) and bool(_SENTENCE.fullmatch(value))


def is_distinctive(value: bytes) -> bool:
    """Whether a value is unusual enough that any other occurrence of it is probably a leak."""
    return len(value) >= (9 if value.isalpha() else 6) and not stand_ins.is_hidden(value)


def is_setting(cookie: str, value: bytes) -> bool:
    """Whether it is a cookie such as `lang=en`, which may also be ordinary text."""
    is_named = names.secrecy(cookie) or re.search(r"(?i)sess|sid|auth|token|key|srf", cookie)
    return not is_named and len(value) < 20 and is_words(value) and not re.search(rb"\d{6}", value)
