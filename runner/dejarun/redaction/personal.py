"""Phone numbers, IBANs, social security numbers and dates of birth, by their form."""

import re
from collections.abc import Iterator

from dejarun.redaction.spans import Range

_EDGE = rb"(?<![\w.+/-])(%s)(?![\w/=-]|\.\d)"
_MONTH = rb"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = rb"\d\d?(?:st|nd|rd|th)?"
_FORMS = {
    "phone number": re.compile(
        _EDGE % rb"\+[1-9](?:[ .()-]{0,2}\d){9,14}|(?:1-)?(?:\(\d{3}\) ?|[2-9]\d\d-)\d{3}-\d{4}"
    ),
    "social security number": re.compile(_EDGE % rb"(?!000|666|9)\d{3}-\d\d-\d{4}"),
    "IBAN": re.compile(_EDGE % rb"[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?"),
    "date of birth": re.compile(
        rb"(?i)\b(?:dob|date of birth|birth ?da(?:te|y)|born)\b(?: is| on| as| to|[ :*(,-])*+"
        rb"(\d{4}-\d\d-\d\d|\d\d?[/.-]\d\d?[/.-]\d{2,4}|%s %s,? \d{4}|%s (?:of )?%s,? \d{4})"
        % (_MONTH, _DAY, _DAY, _MONTH)
    ),
}
# In encoded JSON, something that each of the forms holds.
SIGNS = r"\+[1-9][\d .()-]{9}|\d{3}-(?:\d\d-)?\d{4}|[A-Z]{2}\d\d ?[A-Z0-9]{4}|(?i:born|dob|birth)"


def find(data: bytes) -> Iterator[tuple[str, Range]]:
    """What each looks like, and where it stands."""
    for kind, pattern in _FORMS.items():
        for found in pattern.finditer(data):
            if kind != "IBAN":
                yield kind, found.span(1)
            elif length := _iban_length(found[1]):
                yield kind, (found.start(1), found.start(1) + length)


def _iban_length(value: bytes) -> int:
    """A word in capitals may follow it."""
    for candidate in (value, value.rpartition(b" ")[0]):
        text = candidate.decode().replace(" ", "")
        digits = "".join(str(int(each, 36)) for each in text[4:] + text[:4])
        if len(text) >= 15 and int(digits) % 97 == 1:
            return len(candidate)
    return 0
