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
_LEFT_OVER = re.compile(r"\\([*_`#$.!()\[\]-])|(?<![\d*])\*\*(?!\*)|(?<!\*)\*\*(?![\d*])")
_THOUSANDS_SPACE = re.compile("(?<=\\d)[\u00a0\u2009\u202f](?=\\d{3}(?!\\d))")
_LETTER = "a-z\u00df-\u052f"  # the letters of scripts that put spaces between words
_UNIT = r"(?:[ap]m|[km]g|[kcm]m|ml|lbs?|oz|[kmgt]b|min|hrs?|usd|eur|gbp)\b"
# What would make a number or an id longer. "50.00" is not longer than "50", nor "30-day" than "30".
_NOT_AFTER = rf"(?<![{_LETTER}\d])(?<![{_LETTER}\d][-_])(?<!\d[.,:/'])(?<![\s$€£(]\.)(?<!^\.)"
_NOT_BEFORE = rf"(?:\.00?)?(?:{_UNIT}|(?![{_LETTER}\d]|[.,:/']\d|_[a-z\d]|-(?:[a-z]*\d|[a-z]\b)))"
_PHRASE_PART = re.compile(rf"( - | ?{_DASH} ?)|(-)|((?<=\d) (?=\d))|.")
_REGEX_PART = re.compile(r"\[\^?\]?(?:\\.|[^]\\])*\]|\\[\x00-\x7f]|\\?(.)", re.DOTALL)
_NAMES_A_MARKER = re.compile(r"\\\*|`|\[[^]]*\*")


def has_phrase(text: str, phrase: str) -> bool:
    """Whether a text holds a phrase.

    Case and spacing do not count. A number or an id must be whole; a word need not be.
    """
    if not any(map(str.isalnum, phrase)):
        return composed(phrase) in composed(text)  # it is about punctuation itself
    found = _THOUSANDS_SPACE.sub("'", text)
    # Only a phrase with a marker of its own, such as "****1234", is sought among the markers.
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
    return normalize("NFKC", text.translate(_TYPOGRAPHY)).translate(_TYPOGRAPHY)


def _without_markup(text: str) -> str:
    text = _plain(text)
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
