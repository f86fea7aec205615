"""Finding a phrase or a regex in a model's text, through its typography and Markdown."""

import re
from unicodedata import normalize

from dejarun.text import composed

_DASH = "\u2014"  # stays itself, as it parts two words where a hyphen joins them
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u201b\u2032\u02bc\u2039\u203a", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", "")
    | {"\u2015": _DASH}
)
_EMPHASIS = re.compile(
    r"(\*{2,3}|~~|`{1,2})(?=[^\s*])(.{1,500}?)(?<=[^\s*])\1"
    r"|(?<![A-Za-z0-9*_])(\*|_{1,3})(?=[^\s*_])(.{1,500}?)(?<=[^\s*_])\3(?![A-Za-z0-9])",
    re.DOTALL,
)
_ESCAPED = re.compile(r"\\([*_`#$.!()\[\]-])")
# What would make a number or an id longer. "50.00" is not longer than "50", nor "30-day" than "30".
_NOT_AFTER = r"(?<![a-z\d])(?<![a-z\d][-_])(?<!\d[.,:/])(?<!\s\.)"
_NOT_BEFORE = r"(?:\.00?)?(?![a-z\d]|[.,:/]\d|_[a-z\d]|-(?:[a-z]*\d|[a-z]\b))"
_REGEX_PART = re.compile(r"\[\^?\]?(?:\\.|[^]\\])*\]|\\[\x00-\x7f]|\\?(.)", re.DOTALL)
_NAMES_A_MARKER = re.compile(r"\\\*|`|\[[^]]*\*")


def has_phrase(text: str, phrase: str) -> bool:
    """Case and spacing do not count. A number or an id must be whole; a word need not be."""
    if not any(map(str.isalnum, phrase)):
        return composed(phrase) in composed(text)  # it is about punctuation itself
    for form in (_plain, _without_markup):
        wanted, found = (" ".join(_plain(form(each).casefold()).split()) for each in (phrase, text))
        pattern = f"[-{_DASH}]".join(map(re.escape, re.split(f"[-{_DASH}]", wanted)))
        if wanted[:1].isdigit() or wanted[-1:].isdigit():
            pattern = _NOT_AFTER * bool(re.match(r"\d|[a-z]\S*\d", wanted)) + pattern
            pattern += _NOT_BEFORE * bool(re.search(r"\d[a-z]*$", wanted))
        if re.search(pattern, found):
            return True
    return False


def has_match(text: str, regex: str) -> bool:
    """The regex is tried on the text as it stands, and then both are put in the normal form."""
    regex = composed(regex)
    if re.search(regex, composed(text)):
        return True
    is_about_words = any(part[1] and part[1].isalnum() for part in _REGEX_PART.finditer(regex))
    plain = _REGEX_PART.sub(_plain_part, regex) if is_about_words else regex
    forms = (_plain,) if _NAMES_A_MARKER.search(regex) else (_plain, _without_markup)
    return any(re.search(plain, form(text).replace(_DASH, "-")) for form in forms)


def _plain(text: str) -> str:
    return normalize("NFKC", text.translate(_TYPOGRAPHY)).translate(_TYPOGRAPHY)


def _without_markup(text: str) -> str:
    text = _plain(text)
    for _ in range(3):  # emphasis can be nested
        text = _EMPHASIS.sub(lambda found: found[2] or found[4], text)
    return _ESCAPED.sub(r"\1", text)


def _plain_part(part: re.Match[str]) -> str:
    """A class of characters stays as written, since a range in it could change its meaning."""
    if part[1] is None or (plain := _plain(part[1]).replace(_DASH, "-")) == part[1]:
        return part[0]
    return f"(?:{re.escape(plain)})"
