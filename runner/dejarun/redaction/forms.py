"""Secrets that are known by their own form, or by the URL or command around them."""

import re
from collections.abc import Iterator

from dejarun.redaction import looks, spans
from dejarun.redaction.escapes import BARRIER, Layer
from dejarun.redaction.patterns import CARD, KEY_FORMS, PEM, URL_PASSWORD, compiled
from dejarun.redaction.spans import Range, Span

_KEYS = "|".join(
    [
        KEY_FORMS,
        r"(?:xai|pplx|tvly|xapp|pypi|GOCSPX)-[\w-]{24,}",
        r"(?:r8|do[opr]_v1|shp(?:at|ss|ca|pa)|lsv2_(?:pt|sk)|lin_api|ntn|sbp|glsa)_\w{24,}",
        r"hv[sb]\.[\w-]{24,}",
        r"dapi[0-9a-f]{32}",
        r"AGE-SECRET-KEY-1\w{50,}",
    ]
)
_HOOKS = r"hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks"
_IN_QUERY = r"(?i:key|sig|signature|hmac|auth|x-(?:amz|goog|oss)-(?:signature|credential))"
_WORD = r"""(?:"([^"\n\x00]+)"|'([^'\n\x00]+)'|([^\s"'\x00-][^\s\x00]*))"""
_STRING = r"""(?:'([^'\n\x00]+)'|"([^"\n\x00]+)")"""
_PG_PORT = r":(?:[56]43\d|\*):"
_IN_CODE = r"[\w.~%/+=-]"
_UP_TO = r"\b[^\n\x00|]*?"
_TAKE_P = r"sshpass|(?:docker|podman|az|oc|helm registry) login|mongo(?:sh|dump|restore)?"
# Found by their place, so each is remembered. The secret is the last group that matched.
_PLACES = "|".join(
    [
        rf'://[^\s"\x00/:@\[]*:({URL_PASSWORD})@',
        r'\b[\w.-]+:([^\s"\x00]+)@(?:tcp|unix)\(',
        r'jdbc:oracle:\w+:\w+/([^\s"\x00]+)@',
        rf"""(?:[?&]|&amp;){_IN_QUERY}=([^\s"'&<>#\\\x00()\[\]{{}},]+)""",
        r"""(?:^|\s)(?:-[a-zA-Z]{0,3}u|-U|--(?:proxy-)?user|--auth)[ =]?"""
        r"""(?:"[\w.@-]*:([^"\n\x00]+)"|'[\w.@-]*:([^'\n\x00]+)'|[\w.@-]*:([^\s\x00]+))""",
        rf"\b(?:mysql\w*|mariadb){_UP_TO} -p{_WORD}",
        rf"\b(?:{_TAKE_P}){_UP_TO} -p ?{_WORD}",
        rf"\bredis-cli{_UP_TO} -a {_WORD}",
        r"(?i:identified (?:with \w+ )?by) '((?:[^'\n\x00]|'')+)'",
        r"(?:auth ?= ?|(?:Basic|Digest)Auth)\([^()\n\x00,]*, ?" + _STRING,
        rf"\.login\([^()\n\x00,=]*, ?{_STRING}",
        rf"ConvertTo-SecureString (?:-String )?{_STRING}",
        rf"\b(?:echo|printf) (?:-n )?{_WORD} ?\| ?(?:sudo -S|[^\n\x00|]*--password-stdin)",
        rf"\bhtpasswd -\w*b\w* (?:-\w+ )*[\w./~-]+ [\w.@-]+ {_WORD}",
        rf"[\s\x00][\w.*-]+{_PG_PORT}[\w*-]+:[\w*.@-]+:([^\s\x00]+)",  # a line of .pgpass
        rf"[?&]code=({_IN_CODE}{{20,}})",  # OAuth's; a shorter one is a product's or a country's
    ]
)
# In encoded JSON, something that each of the forms holds.
SIGNS = (
    rf"{_KEYS}|{PEM}|{CARD}|hooks\.slack|api\\*/webhooks|(?i:basic) [\w.~+/=\\-]{{8}}"
    rf'|[?&;]{_IN_QUERY}=|:\\*/\\*/[^\s"/]*(?::[^\d\s"][^\s"]*)?@|@(?:tcp|unix)\(|jdbc:oracle'
    r"""|(?:-[a-zA-Z]{0,3}u|-U|-user|-auth)[ =]?\\*["']?[\w.@-]*:"""
    r"|(?:mysql\w*|mariadb|sshpass|login|mongo\w*|redis-cli) -|(?i:identified (?:with|by) )"
    rf"|[aA]uth ?=? ?\(|\.login\(|-SecureString|sudo -S|password-stdin|htpasswd -|{_PG_PORT}"
    rf"|[?&]code={_IN_CODE}{{20}}"
)

_BEGIN = re.compile(PEM.encode())
_END = re.compile(rb"-----END [A-Z ]+-----")
# A line of the key, whatever stands before it on its line.
_KEY_LINE = re.compile(rb"[A-Za-z0-9+/]{20,}+=*|[A-Za-z0-9+/=]++(?=[\r\n\x00'\\]| *-----END)")
_IS_KEY = re.compile(rb"\x00\s*:")
_LONGEST_GAP = 200
_NOT_A_PASSWORD = re.compile(rb"//.*|[\d.]+\W*|\$.*|root|docker")  # as in `docker run -u 0:0`


def find(layer: Layer) -> Iterator[Span]:
    data = layer.data
    keys = rf"(?:^|[^\w-]|^-|[^\w-]-)({_KEYS})|(?:{_HOOKS})/([\w/-]{{20,}})"
    for match in compiled(rf"{keys}|\b(?i:bearer|basic) ([\w.~+/=-]{{8,}})").finditer(data):
        start, end = match.span(match.lastindex)
        if after_scheme := match.lastindex == 3:
            end = start + len(data[start:end].rstrip(b"."))
        if not after_scheme or looks.is_odd(data[start:end]):
            yield spans.secret(layer, (start, end), named=after_scheme)
    if b"PRIVATE KEY" in data:
        yield from (spans.secret(layer, place) for place in _key_blocks(data))


def find_by_place(layer: Layer) -> Iterator[Span]:
    """For each reading: a plainer one has lost the quotes, and the escapes in a URL."""
    data = layer.data
    for match in compiled(_PLACES).finditer(data):
        start, end = match.span(group := match.lastindex)
        if group in _BARE_WORDS:
            end = start + len(bare_word(data, start))
            if _NOT_A_PASSWORD.fullmatch(data, start, end):
                continue
        value = data[start:end]
        if not (looks.is_empty(value) or looks.is_placeholder(value)):
            yield spans.secret(layer, (start, end), named=True)


_BARE_WORDS = (7, 10, 13, 16)
_BARE_WORD = re.compile(
    rb"""(?:[^\s"'\\\x00<]++|["'](?=[^\s"',:)}\]\x00/>])|\\(?![nrt"'\\u])|<(?!/\w+>|br))*+"""
)


def bare_word(data: bytes, start: int) -> bytes:
    """Up to white space, or to the quote, escape or tag that ends the text around it."""
    found = _BARE_WORD.match(data, start)
    return found[0] if found else b""


def _key_blocks(data: bytes) -> Iterator[Range]:
    """Each private key as one range, or as one for each string if it is a list of lines."""
    done = 0
    for begin in _BEGIN.finditer(data):
        if begin.start() < done:
            continue
        lines, done = _key_lines(data, begin.end())
        if done == len(data):
            yield begin.start(), done
        elif lines:
            start, end = begin.span()
            for line in lines:
                if BARRIER in data[end : line[0]]:
                    yield start, end
                    start = line[0]
                end = line[1]
            yield start, end


def _key_lines(data: bytes, position: int) -> tuple[list[Range], int]:
    """With the closing line, if there is one; and how far that was read."""
    lines: list[Range] = []
    short: list[Range] = []  # since the last sure one: a key's last line, or any word
    for line in _KEY_LINE.finditer(data, position):
        start, end = line.span()
        closing = _END.search(data, position, min(start + 60, position + _LONGEST_GAP))
        if (closing and closing.start() < start) or start - position > _LONGEST_GAP:
            break
        if _IS_KEY.match(data, end) or line[0].isdigit() or (line[0].islower() and end - start > 4):
            continue
        is_in_text = not lines and BARRIER not in data[position:start] and end - start >= 8
        if (
            end - start >= 20
            or (is_in_text and not looks.is_words(line[0]))
            or line[0][:3] == b"MII"
        ):
            lines, position = [*lines, *short, (start, end)], end
            short.clear()
        elif (end - start) % 4 < 2 or line[0].endswith(b"="):
            short.append((start, end))
    if closing := _END.search(data, position, position + _LONGEST_GAP):
        return [*lines, *short, closing.span()] if lines or short else [], closing.end()
    if (
        lines
        and short
        and short[0][0] - position < 12
        and not looks.is_words(data[slice(*short[0])])
    ):
        lines.append(short[0])
    is_cut = len(data) - position < _LONGEST_GAP and not data.endswith(BARRIER)
    return lines, len(data) if is_cut else position
