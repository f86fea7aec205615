"""What a value looks like: ordinary words, something generated, code or a placeholder."""

import re

from dejarun.redaction import names, stand_ins

_RANDOM_SIGN = re.compile(rb"[0-9=!#$^~]|[a-z][A-Z]")
_WORDS = re.compile(
    rb"(?:[!#$^~@&?*%]++(?![A-Za-z0-9])|(?<![A-Za-z0-9])[#$@&*%]|[^A-Za-z0-9!#$^~@&?*%]"
    rb"|(?:\d++|(?:[A-Z]{2,6}(?=[A-Z][a-z]{2})|[A-Z]{2,14}+|[A-Za-z][a-z]{0,17}+)"
    rb"(?:[A-Z][a-z]{1,17}+)*+\d{0,3}+)(?![A-Za-z0-9]))*+"
)
_LOCATION = re.compile(rb"(?:~|\.{0,2})/[A-Za-z]{2,}/|\w+://|.*\.[a-z]{2,4}$")
_EMPTY = re.compile(rb"(?i)true|false|null|none|\*+")
_DATE = re.compile(rb"\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]+)?")
_PLACEHOLDER = re.compile(
    rb"\$\{[\w.:?-]+\}|\$?\{\{.*\}\}|\{[a-z_.\[\]'\"!:]*\}|\$[A-Z_]+\d?|\$[a-z_]+|\$\([a-zA-Z_ ].*"
    rb"|%(?:\([a-z_]+\))?[sr]|%[A-Z_]+%|<[A-Za-z _-]+>|\[(?i:redacted|hidden|filtered)\]|!Ref .*"
    rb"|\W{1,3}|[xX.]+|\d\d?|(?i:nil|undefined|yes|no|on|off)"
)
_CALL = re.compile(
    rb"(?:await |new |not )?[&*$@]?(?P<head>[A-Za-z_][\w.:]*)"
    rb"(?:[(\[].*[)\]](?:\.\w+)*[,;:]?|[(\[](?:.*,)?|\(.*\) .*)"
)
_SENTENCE = re.compile(
    rb"(?i:the|an?|if|is|your|this|optional|required|string|str|used|must|not|see|to|for) .*"
    rb"|.* .*[.:?]"
)


def is_odd(value: bytes) -> bool:
    """Tells a credential from the next word of a sentence."""
    return len(value) >= 20 or (len(value) >= 6 and bool(_RANDOM_SIGN.search(value)))


def is_words(value: bytes) -> bool:
    """Made of words and numbers, as a name, a phrase or an expression is."""
    return bool(_WORDS.fullmatch(value))


def is_generated(value: bytes) -> bool:
    """Enough of a sign where the name is vague."""
    if stand_ins.IN_BYTES.match(value):
        return True
    return len(value) >= 8 and b" " not in value and not (is_words(value) or _LOCATION.match(value))


def is_empty(value: bytes) -> bool:
    return not value.strip() or bool(_EMPTY.fullmatch(value))


def is_date(value: bytes) -> bool:
    return bool(_DATE.fullmatch(value))


def is_placeholder(value: bytes) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value))


def is_call(value: bytes) -> bool:
    found = _CALL.fullmatch(value)
    return bool(found and len(found["head"]) > 1 and is_words(found["head"]))


def is_sentence(value: bytes) -> bool:
    return is_words(value) and bool(_SENTENCE.fullmatch(value))


def is_distinctive(value: bytes) -> bool:
    """Whether meeting the value again is more likely a leak than an ordinary word."""
    return len(value) >= (9 if value.isalpha() else 6) and not stand_ins.is_hidden(value)


def is_setting(cookie: str, value: bytes) -> bool:
    """A cookie such as `lang=en`, which the agent may well use as ordinary text."""
    is_named = names.secrecy(cookie) or re.search(r"(?i)sess|sid|auth|token|key|srf", cookie)
    return not is_named and len(value) < 20 and is_words(value) and not re.search(rb"\d{6}", value)
