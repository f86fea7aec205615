"""Finds secrets by their own form, or by the URL or command around them."""

import re
from collections.abc import Iterator
from typing import Any

from dejarun.common.text import lazy_pattern
from dejarun.redaction import looks
from dejarun.redaction.escapes import QUOTES, Range
from dejarun.redaction.patterns import compiled
from dejarun.redaction.stand_ins import Kind, luhn_sum

Found = tuple[int, int, Kind]

_KEYS = "|".join(
    [
        r"sk-[\w-]{16,}|[sr]k_(?:live|test)_\w{10,}|whsec_[\w+/=]{16,}",
        r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}",
        r"gl(?:pat|rt|dt|ptt|cbt|ft|imt|agent|oas|soat)-[\w-]{16,}(?:\.\w+)*",
        r"xox[abeprs]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|ABSK[\w+/=]{40,}",
        r"AIza[\w-]{30,}|ya29\.[\w.-]{19,}\w|1//0[\w-]{40,}|SG\.[\w-]{16,}\.[\w-]{16,}",
        r"(?:hf|gsk|npm|pul|rpa|fw)[_-][A-Za-z0-9]{30,}|(?:bot\d{6,}:|\d{8,10}:AA)[\w-]{30,}",
        r"eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*|[MN][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,}",
        r"(?:xai|pplx|tvly|xapp|pypi|GOCSPX|nvapi|csk|xkeysib|PMAK|NRAK|sq0atp|sq0csp|tskey"
        r"|bedrock-api-key)-[\w=-]{22,}",
        r"(?:r8|do[opr]_v1|shp(?:at|ss|ca|pa)|lsv2_(?:pt|sk)|lin_api|ntn|sbp|sb_secret|gl(?:sa|c)"
        r"|ops|sntry[su]|pscale_(?:tkn|pw|oauth)|dckr_pat|pcsk|figd|nfp|rubygems)_[\w+/=-]{24,}",
        r"(?:hv[sbr]|dp\.(?:pt|st|sa|ct)(?:\.\w+)?|\w{14}\.atlasv1)\.[\w=-]{24,}",
        r"(?:sha256~|[\w~.-]{3}\dQ~)[\w~.-]{30,}|ATATT3[\w=-]{40,}",
        r"dapi[0-9a-f]{32}|AGE-SECRET-KEY-1\w{50,}",
    ]
)
_PEM = r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
_HOOKS = r"hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks"
_IN_QUERY = r"(?i:key|sig|signature|hmac|auth|x-(?:amz|goog|oss)-(?:signature|credential))"
_DOUBLE = r'\x00-\x05"'
_STRING = rf"""(?:['\x06]([^'\x06\n\x00]+)['\x06]|[\x01-\x05"]([^{_DOUBLE}\n]+)[\x01-\x05"])"""
_WORD = rf"(?:{_STRING}|([^\s{QUOTES}-][^\s{QUOTES}]*))"
_PG_PORT = r":(?:[56]43\d|\*):"
_CODE, _IN_CODE = r"[?&](?:code|appid)=", r"[\w.~%/+=-]"
_SET_TO = r"(?i:(?:set|change|update)d? (?:\w+ )?password|password [a-z ]*(?:set|changed)) to "
_SEED = r"(?i:mnemonic|seed)\W{0,4}[:=]\W{0,5}"  # before a wallet's twelve or more plain words
_CRYPT = r"\$(?:[156y]|2[aby]|apr1|argon2i?d?)\$"  # the start of a password's hash
_UP_TO = r"\b[^\n\x00|]*?"
_TAKE_P = r"sshpass|(?:docker|podman|az|oc|helm registry) login|mongo(?:sh|dump|restore)?"
_USER = r"(?:-[a-zA-Z]{0,3}u|-U|--(?:proxy-)?user|--auth)[ =]?"
# A password may hold an unescaped "#", "," or "/", unless it starts like a port or placeholder.
_URL_PASSWORD = rf"[^\s{_DOUBLE}/?#,]+|[^\d\s{_DOUBLE}/?][^\s{_DOUBLE}/?]*|[A-Za-z+][\w+=/-]*"
# In each of these, the secret is the last group that matched.
_PLACES = "|".join(
    [
        rf"(?:{_HOOKS})/([\w/-]{{20,}})",
        r"\b(?i:bearer|basic) (?P<odd>[\w.~+/=-]{7,}[\w+/=-])",
        rf"://[^\s{_DOUBLE}/:@\[]*:({_URL_PASSWORD})@",
        rf"\b[\w.-]+:([^\s{_DOUBLE}]+)@(?:tcp|unix)\(|jdbc:oracle:\w+:\w+/([^\s{_DOUBLE}]+)@",
        rf"(?:[?&]|&amp;){_IN_QUERY}=([^\s{QUOTES}&<>#\\()\[\]{{}},]+)|\bSignature=(\w{{32,}})",
        rf"{_CODE}({_IN_CODE}{{20,}})",  # a shorter one is a product's or a country's
        rf"{_SET_TO}[{QUOTES}]?(?P<new>[^\s{QUOTES}]*[^\s{QUOTES}.,])",
        rf"{_SEED}((?:[a-z]{{3,8}} ){{11,23}}[a-z]+)",
        rf"({_CRYPT}[\w./$=,+]{{20,}})",
        r"(?i:identified (?:with \w+ )?by) ['\x06]((?:[^'\x06\n\x00]|'')+)['\x06]",
        rf"(?:auth ?= ?|(?:Basic|Digest)Auth|\.login)\([^()\n\x00,=]*, ?{_STRING}",
        rf"\bmachine \S+\s+login \S+\s+password {_WORD}",  # a .netrc
        rf"ConvertTo-SecureString (?:-String )?{_STRING}",
        rf"[\s\x00][\w.*-]+{_PG_PORT}[\w*-]+:[\w*.@-]+:([^\s{_DOUBLE}]+)",  # a line of .pgpass
        rf"\t(?:TRUE|FALSE)\t\d+\t\S+\t([^\s{QUOTES}]{{12,}})",  # a line of a cookie jar
        rf"[{QUOTES}](?:d?[pq]|d|qi|k)[{QUOTES}]: ?[{QUOTES}]([\w-]{{40,}})",  # a JSON Web Key's
    ]
)
# These may overlap the places above, and so are searched for separately.
_COMMANDS = "|".join(
    [
        rf"(?:^|\s){_USER}(?:[{QUOTES}][\w.@-]*:([^{QUOTES}\n]+)|[\w.@-]*:([^\s{QUOTES}]+))",
        rf"\b(?:mysql\w*|mariadb){_UP_TO} -p{_WORD}",
        rf"\b(?:(?:{_TAKE_P}){_UP_TO} -p ?|redis-cli{_UP_TO} -a ){_WORD}",
        rf"\b(?:ldap\w+{_UP_TO} -w|sqlcmd{_UP_TO} -P|snmp-server community|net user \S+) {_WORD}",
        rf"\bsmbclient{_UP_TO} -U ?[\w.@-]+%([^\s{QUOTES}]+)",
        rf"\bcurl{_UP_TO} -b [{QUOTES}]?[\w.-]+=([^\n{QUOTES}]{{12,}}?)(?:[{QUOTES}]| [^=]*?\W )",
        rf"\b(?:echo|printf) (?:-n )?{_WORD} ?\| ?(?:sudo -S|[^\n\x00|]*--password-stdin)",
        rf"\bvault login ([\w.-]{{16,}})|:([^\s{QUOTES}]+)[{QUOTES}]? ?\| ?(?:sudo )?chpasswd",
        rf"\bhtpasswd -\w*b\w* (?:-\w+ )*[\w./~-]+ [\w.@-]+ {_WORD}",
    ]
)
_NOT_A_PASSWORD = lazy_pattern(
    rb"//.*|[\d.]{1,4}\W*|\$.*|root|docker|/\w+"
)  # as in `docker run -u 0:0`

# Full-width, Arabic, Persian, Devanagari, Bengali and Thai digits, and spaces and dashes.
_OTHER_DIGIT = r"\xef\xbc[\x90-\x99]|\xd9[\xa0-\xa9]|\xdb[\xb0-\xb9]|\xe0[\xa5\xa7\xb9][\x90-\xaf]"
_DIGIT = rf"(?:\d|{_OTHER_DIGIT})"
_GAP = r"(?:[ ._-]| - |\xc2\xa0|\xe2\x80[\x80-\x95\xaf]|\xe3\x80\x80|\xef\xbc\x8d)"
_CARD = (
    rf"(?:[2-6]|{_OTHER_DIGIT}){_DIGIT}{{3}}"
    rf"(?:{_DIGIT}{{9,}}|(?:{_GAP}{_DIGIT}{{3,6}}){{2,4}}(?:{_GAP}{_DIGIT}{{1,2}}\b)?)"
)
_ISSUERS = lazy_pattern(
    r"4\d{12}|3(?:0[0-5]|[689]\d)\d{11}|3[47]\d{13}|(?:5[1-5]|2[2-7])\d{14}"
    r"|(?:4\d|35|5[06-8]|6[0-57]|22)\d{14,17}"
)
_SAYS_CARD = lazy_pattern(rb"(?i)card|visa|maestro|karte|carte|tarjeta|\bpan\b|\bcc")

# The signs of the forms above in encoded JSON. Long repeat counts are shortened, as they would give
# the search millions of states on random text.
KEY_SIGNS = re.sub(r"\{\d\d,?\d*\}", "{4,}", f"{_KEYS}|{_PEM}")
CARD_SIGNS = rf"(?:^|[^\d.]|\D\.){_CARD}|\d{{4}}\\+[ux]|\\u(?:ff1|06[6f]|09[6e]|0e5)"
PLACE_SIGNS = (
    r"hooks\.slack|api\\*/webhooks|(?i:basic|bearer) [\w.~+/=\\-]{8}|(?:TRUE|FALSE)\\+t\d"
    rf'|[?&;]{_IN_QUERY}=|:\\*/\\*/[^\s"/]*(?::[^\d\s"][^\s"]*)?@|@(?:tcp|unix)\(|jdbc:oracle'
    rf"""|{_USER}\\*["']?[\w.@-]*:|(?:mysql\w*|mariadb|sshpass|login|mongo\w*|redis-cli) -| -b """
    rf"|(?i:identified (?:with|by) )|[aA]uth ?=? ?\(|\.login\(|-SecureString|sudo -S|htpasswd -"
    r"|(?:ldap\w+|sqlcmd|snmp-server|net user|smbclient) |machine [\w-]+\."
    rf"|{_CRYPT}|{_SET_TO}|{_SEED}[a-z]+ "
    rf"|password-stdin|chpasswd|vault login|kty\W|Signature=|{_PG_PORT}|{_CODE}{_IN_CODE}{{20}}"
)

_BEGIN = lazy_pattern(_PEM.encode())
_END = lazy_pattern(rb"-----END [A-Z ]+-----")
# A line of a key, whatever stands before it: a long one, or a short one that ends its line.
_KEY_LINE = lazy_pattern(
    rb"[A-Za-z0-9+/]{20,}+=*|(?<![\w,-])(?=\w*[A-Z])[A-Za-z0-9+/=]{4,}+"
    rb"(?=[\r\n%s]| *-----END|$)(?![%s]\s*:)" % (QUOTES.encode(), QUOTES.encode())
)
_LONGEST_GAP = 200
_LOCAL_BACKWARDS = lazy_pattern(
    rb"(?:[A-Za-z0-9._+-]++|[\x80-\xbf][\xc3-\xd3])++"
    rb"(?:['\x06][oOdD](?![A-Za-z])[A-Za-z0-9._+-]*)?"
)
_AT_DOMAIN = lazy_pattern(rb"@(?:(?:[A-Za-z0-9-]++|[\xc3-\xd3][\x80-\xbf])++\.){1,8}[A-Za-z]{2,24}")
_FILE_TYPES = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp", b".js", b".css", b".service")
_TAG_OR_STRING = lazy_pattern(rb'(?P<tag>\x00\$[a-z\d]+\x00:)|[^\x00-\x05"]{2,}')
_BACKSLASH = ord("\\")


def keys(text: bytes) -> Iterator[Found]:
    for match in compiled(rf"\b(?:{_KEYS})").finditer(text):
        start, end = match.span()
        if not re.search(rb"\w-?\Z|--\Z", text[max(0, start - 2) : start]):
            yield start, end, "secret"
    if b"PRIVATE KEY" in text:
        yield from ((start, end, "secret") for start, end in _key_blocks(text))


def by_place(text: bytes) -> Iterator[Found]:
    for pattern in (_PLACES, _COMMANDS):
        for match in compiled(pattern).finditer(text):
            start, end = match.span(match.lastindex)
            value = text[start:end]
            if pattern is _COMMANDS and _NOT_A_PASSWORD.fullmatch(value):
                continue
            # "Basic" followed by a plain word is prose, not a header.
            is_prose = match.lastgroup and not (
                looks.is_odd(value) or re.search(rb".[A-Z=]", value)
            )
            if not (is_prose or looks.is_placeholder(value)):
                yield start, end, "secret"


def cards(text: bytes) -> Iterator[Found]:
    for match in compiled(_CARD).finditer(text):
        yield from _cards(text, *match.span())


def _cards(text: bytes, start: int, end: int) -> Iterator[Found]:
    """Find a card number in a run of digits.

    A number may go on with the card's expiry date or code, so its first groups count too.
    """
    if end - start > 100 or re.search(rb"(?:[A-Za-z\d]|\d[.-])\Z", text[max(0, start - 2) : start]):
        return
    written = text[start:end].decode(errors="replace")
    for group in re.finditer(r"\d+", written):
        stop = start + len(written[: group.end()].encode())
        digits = card_digits(text[start:stop])
        if digits and not re.match(rb"[A-Za-z]|[.-]\d{4}", text[stop : stop + 5]):
            # Barcodes and long ids pass the check one time in ten.
            is_rare = len(digits) in (13, 17, 18) and group.start() == 0
            if not is_rare or _SAYS_CARD.search(text, max(0, start - 60), stop + 20):
                yield start, stop, "card"
                return


def card_digits(value: bytes) -> str | None:
    """The digits of a valid card number, in whatever digits and gaps it is written."""
    if len(value) < 13 or len(value) > 80 or re.search(rb"[A-Za-z]", value):
        return None
    digits = "".join(str(int(each)) for each in value.decode(errors="replace") if each.isdecimal())
    return digits if _ISSUERS.fullmatch(digits) and luhn_sum(digits) % 10 == 0 else None


def addresses(text: bytes) -> Iterator[Range]:
    """E-mail addresses. The text may still hold the escapes of white space and quotes."""
    if (first := text.find(b"@")) < 0:
        return
    backwards, size, floor = text[::-1], len(text), 0
    for domain in _AT_DOMAIN.finditer(text, first):
        at, end = domain.span()
        earliest = at - 128 if at - 128 > floor else floor
        if before := _LOCAL_BACKWARDS.match(backwards, size - at, size - earliest):
            start = size - before.end()
            start += text[start - 1] == _BACKSLASH and start > 0 and text[start] in b"nrtbf"
            local = text[start:at].lstrip(b".+-")
            if local and local != b"git" and not domain[0].endswith(_FILE_TYPES):
                floor = end
                yield at - len(local), end


def custom(text: bytes, patterns: list[Any]) -> Iterator[Found]:
    """Find the matches of the user's patterns.

    It goes string by string, so that a greedy pattern cannot swallow the JSON around its match.
    A trace's own tags, such as `$tuple`, are passed over.
    """
    for piece in _TAG_OR_STRING.finditer(text) if patterns else ():
        for pattern in () if piece["tag"] else patterns:
            for match in pattern.finditer(piece[0]):
                yield piece.start() + match.start(), piece.start() + match.end(), "secret"


def _key_blocks(text: bytes) -> Iterator[Range]:
    """Each private key as one range, or as one for each string if it is a list of lines."""
    end = 0
    for begin in _BEGIN.finditer(text):
        if begin.start() < end:
            continue
        start, end = begin.span()
        while line := _next_key_line(text, end):
            if re.search(rb'[\x00-\x05"]', text[end : line.start()]):
                yield start, end
                start = line.start()
            end = line.end()
            if line.re is _END:
                break
        if end > begin.end():
            yield start, end


def _next_key_line(text: bytes, at: int) -> re.Match[bytes] | None:
    closing = _END.search(text, at, at + _LONGEST_GAP)
    for line in _KEY_LINE.finditer(text, at, closing.start() if closing else at + 2**14):
        if line.start() - at > _LONGEST_GAP:
            break
        if len(line[0]) >= 20 or closing or not looks.is_words(line[0]):
            return line
    return closing
