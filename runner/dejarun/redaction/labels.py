"""Secrets' names in a text, and what joins a name to its value."""

import re
import string
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from dejarun.redaction.names import Secrecy, is_variant
from dejarun.redaction.patterns import compiled
from dejarun.redaction.rules import Rules

Joint = Literal[
    "key",  # "name": value
    "colon",  # name: value
    "tight",  # name=value
    "spaced",  # name = value, and the assignments of programming languages
    "option",  # --name value
    "literal",  # f("name", "value"), name == "value"
    "word",  # the name is value
    "cell",  # | name | value |
    "column",  # in a table's head; `value` is where the name ends
    "element",  # <name>value</name>
    "part",  # of a multipart form
]


class Label(Struct, gc=False):
    """A secret's name, with a place where its value may start."""

    name: str
    secrecy: Secrecy
    start: int  # of the name, or of the word "value" that stands for it
    joint: Joint
    value: int


_IN_A_NAME = (string.ascii_letters + string.digits + "_.-").encode()
_REST_OF_NAME = re.compile(rb"[\w.-]{0,64}")
_ONE_MORE_WORD = re.compile(rb" (\w{1,12})(?=\*{0,2}:)")
_CLOSE = rb"""(?:["'`]\]?|\]|\[\d*\]|\*\*|</(?:b|strong|code)>){0,2}"""
_TYPE = rb"[ \t]*:[ \t]*&?(?:'static )?[A-Za-z][\w.\[\]<>|, ?]{0,40}?(?: = |=(?=[\"']))| string = "
# With a file's name, line numbers, quote marks and diff signs.
_GUTTER = rb"(?:(?<=\n)[\w./-]{1,120}[:-]\d+[:-]|[\s,;\d>+|:#-]|\\[nrt]|\xe2\x86\x92){1,60}"
_ATTRIBUTE = rb"""["']?\w+["']?\s*[:=]\s*["']?\w*["']?"""
_VALUE = rb"(?i:(?:parameter|option)?_?value)"
_JOINTS: list[tuple[Joint, bytes]] = [
    ("part", rb'"\r\n(?:[^\r\n\x00]+\r\n){0,8}\r\n'),
    ("key", rb"""(?:'?"|')\s*(?::(?!=)|=>)\s*|\\"\}":\s*"""),  # the second is a key that is bytes
    (
        "literal",
        rb"""["']\}?,\s*(?:\{"\$bytes":|default=)?|["']?[\])]? (?:[=!]==?|\|\||\?\?|or) |\(""",
    ),
    (
        "spaced",
        rb"%s(?:%s|[ \t]*(?::=|\?=|=>(?=[ \"']))|[ \t]+(?:=|<-)(?!=)|=(?= ))[ \t]*"
        % (_CLOSE, _TYPE),
    ),
    ("tight", _CLOSE + b"="),
    ("colon", _CLOSE + rb"[ \t]*(?::(?!:|//)|\xef\xbc\x9a)(?:(?:\*\*|__|</\w+>)(?=\s))?[ \t]*"),
    ("cell", _CLOSE + rb"(?:[ \t]*\|[ \t]+|:?</t[dh]>\s*<td[^<>]{0,80}>)"),
    ("element", rb"(?: [\w:]+=\"[^\"<>]{0,200}\"){0,3}>(?:<!\[CDATA\[)?|</key>\s*<string>"),
    ("word", _CLOSE + rb"[ \t]+(?:is:? |to )?"),
]
_JOINT = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), each) for name, each in _JOINTS))
_END_OF_CELL = re.compile(rb'["*`]{0,2}(?: *(?:[|\t\r\n]|\xe2\x94\x82)|[,;][\w"]|  )')
_BLOCK = re.compile(rb'" \{\s+(?:\w+ *= .{0,200}+\s+){0,4}?(default)\b')  # Terraform's variable
_COLON = re.compile(dict(_JOINTS)["colon"])
_NAME_OF_RECORD = re.compile(
    rb"""(?i:name|key|id)["']?\s*[:=>]\s*["']?[\w/]*$|(?:variable |type=)"$"""
)
_RECORD = re.compile(
    rb"""["']?(?:</\w+>\s*<|%s(?:%s%s){0,2}?["']?)(%s)""" % (_GUTTER, _ATTRIBUTE, _GUTTER, _VALUE)
)
_VALUE_FIRST = re.compile(
    rb"""\b(%s)["']?\s*[:=][^\n{}<>]{1,200}\n?[\s"']*(?i:name|key)["']?\s*[:=]\s*["']?$""" % _VALUE
)
# In encoded JSON, what follows a name wherever `labels` finds one.
_WORTH_A_LOOK = re.compile(
    rb"""\\*["'`]|[\]\[*<>(:=\xef]|\\+[nrt]| *(?:[:=|<?!]|is|to |or |string|\\*["'`])"""
    rb"|[,;]\w|  | ?\xe2| +[^\s\\]*[\dA-Z=]"
)


def name_around(data: bytes, start: int, end: int, rules: Rules) -> tuple[str, int, int]:
    """The whole name that holds this stem, and where it stands."""
    before = data[max(0, start - 64) : start]
    first = start - len(before) + len(before.rstrip(_IN_A_NAME))
    first += data[first - 1 : first] == b"\\" and data[first] in b"nrt" and first < start
    last = _REST_OF_NAME.match(data, end).end()  # type: ignore[union-attr]
    whole = data[first:last]
    name = whole.strip(b"-._\"':=\\")
    first += whole.find(name)
    if not data.startswith(b"__", last - 2):  # Markdown's bold
        last = first + len(whole[whole.find(name) :].rstrip(b"-.\"':=\\"))
    text = name.decode(errors="replace")
    if (more := _ONE_MORE_WORD.match(data, last)) and is_variant([more[1].decode().lower()]):
        last = more.end(1)  # "Password Prod:"
    if data[first - 1 : first] == b" " and rules.secrecy(text) is not Secrecy.ALWAYS:
        # A label may be written as words: "Access token", "Date of birth".
        words = data[max(0, first - 40) : first].replace(b"\\n", b"\\ ")
        for found in re.findall(rb"(?=\b((?:[A-Za-z]+ ){1,2})$)", words):
            longer = found.decode() + text
            if rules.secrecy(longer) >= Secrecy.IF_DIGITS and not text.isupper():
                return longer, first - len(found), last
    return text, first, last


def is_worth_a_look(data: bytes, start: int, end: int, rules: Rules) -> bool:
    """For a stem in encoded JSON: most are in no secret's name, or in one with no value."""
    name, first, last = name_around(data, start, end, rules)
    if not rules.secrecy(name):
        return False
    is_command = name.isupper() or data[first - 1 : first] == b"-" or name.endswith("pass")
    return is_command or bool(_WORTH_A_LOOK.match(data, last))


def labels(data: bytes, rules: Rules) -> Iterator[Label]:
    last = 0
    for stem in compiled(rules.stems).finditer(data):
        if stem.start() < last:
            continue
        name, first, last = name_around(data, stem.start(), stem.end(), rules)
        if not (level := rules.secrecy(name)):
            continue
        before = data[max(0, first - 40) : first]
        if _END_OF_CELL.match(data, last):
            yield Label(name, level, first, "column", last)
        if _NAME_OF_RECORD.search(before):
            record = (
                _RECORD.match(data, last)
                or _BLOCK.match(data, last)
                or _VALUE_FIRST.search(data, max(0, first - 260), first)
            )
            if record and (joint := _JOINT.match(data, record.end(1))):
                kind: Joint = joint.lastgroup  # type: ignore[assignment]
                is_sure = kind == "spaced" and level is Secrecy.IF_SETTING
                yield Label(
                    name, Secrecy.ALWAYS if is_sure else level, record.start(1), kind, joint.end()
                )
        if joint := _JOINT.match(data, last):
            kind = joint.lastgroup  # type: ignore[assignment]
            if kind == "word" and re.search(rb"(?:^|[\s\x00'\"])--?$", before):
                kind = "option"
            yield Label(name, level, first, kind, joint.end())
            if kind == "spaced" and (colon := _COLON.match(data, last)):  # it only looked typed
                yield Label(name, level, first, "colon", colon.end())
