"""Finds the values to hide because of a name next to them, such as "password".

No syntax is parsed. A value follows its name after a sign such as `:` or `=`, or it is the `value`
of a record that holds the name, or it stands in the name's column, or it is close by and looks
generated. Where its end is in doubt the longer reading wins: half a secret is worse than none.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from dejarun.common.text import lazy_pattern
from dejarun.redaction import looks, personal, stand_ins
from dejarun.redaction.escapes import DEPTHS, QUOTES, Range
from dejarun.redaction.forms import Found
from dejarun.redaction.names import Secrecy
from dejarun.redaction.patterns import compiled
from dejarun.redaction.rules import Name, Rules


def _pattern(pattern: str) -> re.Pattern[bytes]:
    """Compile a pattern in which `§` is any quote (inside `[]`), and `¶` is a line's margin."""
    margin = r"(?:[\w./-]+(?<!redacted)[:-]\d+[:-])?"  # as grep prints it
    margin += r"(?:[ \t>+|#*]|-(?=\s)|\d+[\t:|]|\d+\xe2\x86\x92)*+"
    return lazy_pattern(pattern.replace("§", QUOTES).replace("¶", margin).encode())


_NAME = _pattern(r"(?:[\w.-]|[\xc3-\xd1][\x80-\xbf]|[ '](?=\w))*+")
_JOINT = _pattern(
    r"(?P<close>(?:[§`*\]}]|\[\d*\]|</(?:b|strong|code)>){0,4})(?:"
    r"(?P<spaced>[ \t]*(?::[ \t]*&?[A-Za-z][\w.\[\]<>|' ]{0,40}?(?: =(?= )|=(?=[§]))| string ="
    r"|:=|\?=|=>)|[ \t]+(?:=(?!=)|<-)|=(?= ))"
    r"|(?P<tight>=(?!=))"
    r"|(?P<colon>[ \t]*(?:(?:is)?:(?!:|//)|\xef\xbc\x9a)(?:(?:\*\*|</\w+>)(?=\s))?)"
    r"|(?P<element>(?: [\w:]+=[§][^§<>]{0,200}[§]){0,3}>(?:<!\[CDATA\[)?\s*|</key>\s*<string>)"
    r"|(?P<part>(?<=[§])\r\n(?:[^\r\n\x00]+\r\n){0,8}\r\n)"
    r"|(?P<pair>(?<=[§}]),\s*(?:\{[§]\$bytes[§]:|default=)?)"
    r"|(?P<stated>[ \t]*(?:\||\xe2\x94\x82)|:?</t[dh]>\s*<td[^<>]{0,80}>"
    r"| (?:is|was|ist|est|es)\b)"
    r"|(?P<space>[ \t]))[ \t]*"
)
_STRINGS = "|".join(rf"\x0{depth}[^\x00-\x0{depth}]*+\x0{depth}" for depth in range(DEPTHS))
# A single quote inside a word goes on with the string, as in 'it'"'"'s' and 'it''s'.
_STRINGS += r"""|"[^\x00-\x05"]*+"|\x06[^\x00\x06']*+\x06|`[^`\x00\n]*+`"""
_STRINGS += r"""|'(?:[^'\x00]++|''|'(?=\w|[\x01-\x06"]['\w])){0,40}+'"""
_STRING = _pattern(rf"(?:(?:Secret\w*|\[\]byte)?\(\s*|[bfru@]|[§]{{2}}(?=[§]\w))?({_STRINGS})")
_AFTER_A_STRING = b" \t\r\n)]},:;.+%\x00"
_CHANGED_TO = _pattern(r" ?(?:-+>|=>|\xe2\x86\x92| to(?= [§])) ?")
_NEW_FIELD = r"(?:amp;)? ?[A-Za-z_][\w.%\[\]-]{0,30}(?: [A-Z][a-z]+){0,2}=(?!=)"
_WORD = _pattern(
    rf"(?:[^\s§<&;,\\]++|(?!\x00)[§](?=\w)|<(?!/\w|br)|[&;,](?!{_NEW_FIELD})|\\(?!\s))*+"
)
_SIMPLE = _pattern(r"(?=[A-Za-z]*\d)[A-Za-z\d]++(?= (?![=-])|[\n\x00])")
_LINE = _pattern(r"(?:[^\r\n§]++|(?!\x00)[§](?![}\]]|, ?[§][\w-]+[§]:))*+")
_NEXT_LINE = _pattern(rf"\r?\n(¶)({_LINE.pattern.decode()})")
_LINE_START = _pattern(r"(?:^|[\r\n§])(¶)(?i:export |set |env |arg )?\Z")
_END_OF_PHRASE = _pattern(
    r"[ \t]+(?:#\s|// |&&|\|\|? |\\$|[\w.-]+=)|\s{2}|</\w|<br|[§][ )]|, [\w -]+: |\**$"
)
_GOES_ON_BELOW = _pattern(r"(?:\\|\()?[ \t]*\r?\n(?:¶(?:```\w*)?\r?\n){0,3}¶")
_BLOCK = _pattern(r"(?:!!?\w+ +)?[|>][+\d-]{0,2}[ \t]*(?=\r?\n)")
_HERE_DOCUMENT = _pattern(
    r"<<[<~-]?[§]?([A-Z]{2,20})[§]?\r?\n[ \t]*((?:(?!<<\1)[^\x00]){0,9999}?)\r?\n¶\1\b"
)
_ENTRY = _pattern(r"(?:[\w.-]+:(?: +|$))?[§]?([^§]*)")
_SCHEME = _pattern(r"(?i:bearer|basic|token|bot|apikey|digest) +(?=\S)")
_COOKIE = _pattern(r"[§]?(?:; ?)?([\w.-]+)=(?!\x00)[§]?([^\s;§]*)")
_CODE = _pattern(
    r"(?:str|string|bytes|int|bool|boolean|number|float|[Aa]ny|String|SecretStr|Text|text|object"
    r"|dict|list|pass|return|break|continue|raise)\b(?![-@!$]).*|.*[,;(\[{:]|.* [|=] .*"
    r"|[A-Za-z_]\w*[.(\[][A-Za-z_].*|[(\[{-].*"
)
_IN_BRACKETS = _pattern(rf"({_STRINGS})(\s*:)?|[\[\]{{}}§]")
# Keys whose values describe a secret (in a JSON Schema or a value's tag) and do not hold one.
_DESCRIBING = _pattern(r"type|title|description|format|pattern|\$(?:ref|object|enum)|unset")
_HOLDS_A_NUMBER = _pattern(r"(?i)|\$\w+|\w*number|data|value|e164|home|work|cell")
_UUID = _pattern(r"(?i)[\da-f]{8}-?[\da-f]{4}-?[1-7][\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")

_NAMES_A_RECORD = _pattern(
    r"(?i)(?:name|key|id|type|kind|path|field|label|variable|system)[§]?\s*[:=> ]\s*[§]?[\w/:.-]*\Z"
    r"|(?P<control>selector|locator|element)[§]?[:=] ?[§][^\x00\n,]*\Z"
)
# Matches the end of a record, and fields that may hold its value, but no word after a dash.
_IN_RECORD = (
    r"[{}]|/>|\n[ +\d\t>]*- |-?\b(?:\w*[vV]alue|VALUE|old|new|before|after|from|to"
    r"|default|result|data|text)\b"
)
_KIND = _pattern(r"\bkind[§]?: ?[§]?[A-Z]")
_DATA = _pattern(r"\b(?:stringD|d)ata\b")

_NEAR = _pattern(r"(?:[^\n§]++|(?!\x00)[§](?![,}\]])){0,20}+")
_NEAR_WORD = _pattern(
    r"(?:value|content)=|[A-Za-z_][\w.-]*+[§]?(?P<key>:\s|=(?![=\s]))|[^\s§`<>()\[\],;|]{10,}+"
)
_LEADS = _pattern(r"(?<![^\s§`])([^\s§`]{10,}+)[§`]? [ai]s (?:the|your|my) (?:\w+ )?\Z")
_GROUP = _pattern(r"[\[(]((?:[^\[\]()§]++|" + _STRINGS + r"){1,400}+)[\])]")
_ROW = _pattern(
    r"(?i)\W{0,80}?(?:(?:rows|values|data|records|results?|parameters|params)\W{1,40}?)?"
    + _GROUP.pattern.decode()
)
_END_OF_CELL = _pattern(r"[§*`]{0,2}(?: *(?:[|\t\r\n,;)\]]|\xe2\x94\x82)|  )")
_SEPARATORS = [
    _pattern(rf"[\x00-\x05\"][^\x00-\x05\"\r\n]*[\x00-\x05\"]|\B'[^'\n\x00]*'|({each})")
    for each in (r"\||\xe2\x94\x82", r"\t", r",(?! )", r";(?! )", r"  +", ",")
]
_A_SEPARATOR = _pattern(r"[|\t\xe2]|[,;](?! )|  ")
_HEAD_START = _pattern(r"(?s).*(?:\n|\x00|(?:[§]: ?|[\[(])[§])")
_INDENTED_HEAD = _pattern(r"[\n§](  [\w ]*+)\Z")
_HEADING = _pattern(r"[\w .#/:\x80-\xff-]{0,80}")
_RULE = _pattern(r"[\s\d:+|,]*(?:--|==|\xe2[\x94\x95][^\x82])(?:[\s:+|=,-]|\xe2[\x94\x95].)*+")
_LONGEST_LINE = 4096
_FRAME = b" \t\r\n\"'*`" + bytes(range(7))


def find(text: bytes, rules: Rules) -> list[Found]:
    return _Finder(text, rules).find()


class _Finder:
    """Goes through the names in one reading of a text, from left to right."""

    def __init__(self, text: bytes, rules: Rules) -> None:
        self._text, self._rules = text, rules
        self._found: list[Found] = []
        self._done = 0  # the end of the last value; names before it are skipped
        self._brackets_read = self._no_head = 0
        self._rows: Range = 0, 0  # where the rows of the last table are
        self._near_read = 0
        self._may_read = 8 * len(text) + 2**16  # a byte budget: a long word may hold many names

    def find(self) -> list[Found]:
        text, named = self._text, self._rules.name
        for match in self._rules.names.finditer(text):
            start, end = match.span()
            end = _NAME.match(text, start, end).end()  # type: ignore[union-attr]
            if start >= self._done and end - start < 200 and (name := named(text[start:end])):
                self._look_around(name, start, end)
        # A postcode with no street near it identifies only a town.
        streets = {start // 256 for start, _, kind in self._found if kind == "street"}
        return [
            found
            for found in self._found
            if found[2] != "postcode" or streets & {found[0] // 256 + step for step in (-1, 0, 1)}
        ]

    def _look_around(self, name: Name, start: int, end: int) -> None:
        text = self._text
        if name.personal == "birth":
            self._found += personal.split_date(text, end)
        joint = _JOINT.match(text, end)
        kind = joint.lastgroup if joint else None
        if joint and kind in ("colon", "tight", "spaced"):
            if text.startswith((b"true", b"True"), joint.end()) or (name.secrecy and name.is_flag):
                if name.secrecy == Secrecy.IF_RANDOM or text.startswith((b"t", b"T"), joint.end()):
                    self._record(name, start, end)
            elif not self._value(name, start, joint) and not joint["close"]:
                self._near(name, joint.end())
            return
        is_whole = name.personal or (_END_OF_CELL.match(text, end) and not name.is_flag)
        if is_whole and self._column(name, start, end):
            return
        if name.personal not in ("name", "role") and (
            record := _NAMES_A_RECORD.search(text, max(0, start - 80), start)
        ):
            self._record(name, start, end, is_control=bool(record["control"]))
        if not name.is_flag and not (joint and self._value(name, start, joint)):
            self._near(name, end)
            led = _LEADS.search(text, max(0, start - 100), start) if text[start - 1] == 32 else None
            if led and name.secrecy and looks.is_key(led[1]):
                self._hide(name, *led.span(1))

    def _hide(self, name: Name, start: int, end: int, least: Secrecy = Secrecy.ALWAYS) -> bool:
        """Hide a value if it fits its name. `least` caps how far the name is trusted."""
        text = self._text
        if name.personal:
            return self._hide_personal(name, start, end, is_whole=True)
        level = min(name.secrecy, least)
        if scheme := _SCHEME.match(text, start, end):
            start, level = scheme.end(), max(level, name.secrecy)
            level = Secrecy.ALWAYS if name.text.lower().endswith("authorization") else level
        value = text[start:end]
        if level == Secrecy.IF_ODD:  # a stand-in does not make the words around it odd
            value = stand_ins.IN_BYTES.sub(b"x", value)
        if level == Secrecy.IF_RANDOM:
            # A session id that is a UUID names a conversation, not a login.
            is_id = name.text in ("session", "session_id", "sessionId") and _UUID.fullmatch(value)
            fits = looks.is_generated(value) and not is_id
        else:
            fits = level > Secrecy.IF_ODD or looks.is_odd(value)
        if not fits or looks.is_placeholder(value) or self._is_harmless(name, value, start):
            return False
        self._found.append((start, end, "secret"))
        self._done = max(self._done, end)
        return True

    def _hide_personal(self, name: Name, start: int, end: int, *, is_whole: bool) -> bool:
        assert name.personal
        found = personal.in_field(name.personal, self._text, start, end, is_whole)
        if found and not self._rules.allows(self._text[start : found[-1][1]]):
            self._found += found
        return bool(found)

    def _is_harmless(self, name: Name, value: bytes, at: int) -> bool:
        if looks.is_date(value):
            return not self._rules.is_own_field(name.text)
        if name.text == "token":
            return b"logprob" in self._text[max(0, at - 120) : at + 120]
        if name.text.lower() == "pincode":  # India's postcode
            return len(value) == 6
        return name.text.lower().endswith("pwd") and value[:1] == b"/" and looks.is_words(value)

    def _value(self, name: Name, start: int, joint: re.Match[bytes]) -> bool:
        """Hide the value after a separator such as `=`, and return whether there was one."""
        text, at, kind = self._text, joint.end(), joint.lastgroup
        is_key = joint["close"][-1:] not in (b"", b"*", b"`", b">") and kind != "tight"
        if kind == "tight" and name.secrecy and (simple := _SIMPLE.match(text, at)):
            return self._hide(name, at, simple.end())  # the commonest case, at half the cost
        if kind == "space" and (text[start] == ord("-") or self._is_command(name, start)):
            kind = "tight"
        if kind in ("element", "part"):
            end = _LINE.match(text, at).end()  # type: ignore[union-attr]
            closing = re.search(rb"\s*(?:</|\]\]>)|$", text[at:end])
            is_closed = kind == "part" or (closing and closing[0] and text[at] != ord("<"))
            return bool(closing and is_closed and self._hide(name, at, at + closing.start()))
        if kind in ("pair", "stated", "space"):
            return self._beside(name, start, at, kind)
        if name.text.lower().endswith("cookie") and _COOKIE.match(text, at):
            return self._cookies(at)
        if block := _BLOCK.match(text, at):
            lines = list(self._below(start, block.end()))
            return bool(lines) and self._hide(name, lines[0][0], lines[-1][1])
        if document := _HERE_DOCUMENT.match(text, at):
            return self._hide(name, *document.span(2))
        if below := _GOES_ON_BELOW.match(text, at):
            if not is_key and self._nested(name, start, at):
                return True
            at = below.end()
            if name.personal and not is_key and not self._margin(start):
                return False
        if text[at : at + 1] in b"[{" and (is_key or kind != "tight") and self._inside(name, at):
            return True
        least = Secrecy.ALWAYS
        if kind == "spaced" and name.secrecy == Secrecy.IF_SETTING:
            least = Secrecy.IF_RANDOM
        elif is_key and (text[start - 1] == ord(" ") or joint["close"] == b"'\0"):
            # The key is a question or a piece of code, which only ends in the name.
            least = Secrecy.IF_ODD
        if string := _STRING.match(text, at):
            first = string.start(1) + 1
            # The quote may instead close the string that holds the name, as in input("Password: ").
            is_opening = text[first - 1] and text[first] not in _AFTER_A_STRING
            if is_key or (is_opening and not (below and kind == "colon" and b" " in string[1])):
                return self._strings(name, string, least)
        if is_key and kind == "colon":
            number = re.compile(rb"\d+(?![\w.])").match(text, at)
            return bool(number and self._hide(name, *number.span()))
        return self._bare(name, start, at, kind or "", least, is_below=bool(below))

    def _is_command(self, name: Name, start: int) -> bool:
        before = self._text[max(0, start - 7) : start].lower()
        is_set = name.text.isupper() and before.endswith((b"env ", b"arg ", b"with "))
        return is_set or name.text in ("requirepass", "masterauth")

    def _strings(self, name: Name, string: re.Match[bytes], least: Secrecy) -> bool:
        """Hide a quoted value, and the new one in a change such as "old" -> "new"."""
        was_hidden = self._hide(name, string.start(1) + 1, string.end() - 1, least)
        arrow = _CHANGED_TO.match(self._text, string.end())
        if arrow and (new := _STRING.match(self._text, arrow.end())):
            return self._hide(name, new.start(1) + 1, new.end() - 1, least)
        return was_hidden

    def _beside(self, name: Name, start: int, at: int, kind: str) -> bool:
        """Hide the value that stands beside a secret's name, if it looks like a secret.

        After a comma, a space or a bar, the next word may well be something else.
        """
        text = self._text
        string = _STRING.match(text, at)
        if string and (text[string.start(1)] or kind == "pair"):
            first, end = string.start(1) + 1, string.end() - 1
        elif kind == "pair":
            return False
        else:
            first, end = self._word(at)
        if name.personal:
            is_in_row = kind == "stated" and name.personal != "role" and text[at - 2] != ord("s")
            return is_in_row and self._hide_personal(name, first, self._line(first), is_whole=False)
        value = _SCHEME.sub(b"", text[first:end], 1)
        if kind == "pair":
            if (
                text[start - 1] > ord("'")
                or text[start - 1] == ord(" ")
                or text[end + 1 :][:1] == b":"
            ):
                return False
            is_option = text[start] == ord("-") and not value.startswith(b"-")
            return (is_option or not looks.is_words(value)) and self._hide(name, first, end)
        is_sure = kind == "stated" or string
        is_odd = looks.is_odd(value) and not (looks.is_call(value) or b" " in value)
        return bool(is_sure and is_odd and name.secrecy >= Secrecy.IF_ODD) and self._hide(
            name, first, end
        )

    def _margin(self, start: int) -> re.Match[bytes] | None:
        """What precedes the name, if it starts its line."""
        return _LINE_START.search(self._text, max(0, start - 80), start)

    def _line(self, at: int) -> int:
        return _LINE.match(self._text, at, at + _LONGEST_LINE).end()  # type: ignore[union-attr]

    def _word(self, at: int) -> Range:
        """The word that starts here, less a comma or bracket that belongs to the text around it."""
        text = self._text
        scheme = _SCHEME.match(text, at)
        word = _WORD.match(text, scheme.end() if scheme else at)
        assert word
        self._may_read -= len(word[0])
        if self._may_read < 0 and len(word[0]) > 256:  # hiding it whole keeps the time linear
            self._found.append((at, word.end(), "secret"))
            self._done = max(self._done, word.end())
        bare = word[0].rstrip(b".,;:*`")
        for opener, closer in (b"()", b"[]", b"{}") if not bare[-1:].isalnum() else ():
            if bare and bare[-1] == closer and opener not in bare:
                bare = bare.rstrip(b")]},.")
        return at, word.start() + len(bare)

    def _bare(
        self, name: Name, start: int, at: int, kind: str, least: Secrecy, *, is_below: bool
    ) -> bool:
        """Hide a value with no quotes: one odd word, or else the plain words that fill its line."""
        text = self._text
        at += text[at : at + 1] in b"\x01\x02\"'" and text[at + 1 : at + 2].isalnum()  # cut off
        if name.personal:
            is_word = kind == "tight" and name.personal == "person"
            end = self._word(at)[1] if is_word else self._line(at)
            is_whole = is_word and text[end : end + 1] not in b",)"
            return kind != "spaced" and self._hide_personal(name, at, end, is_whole=is_whole)
        end = self._word(at)[1]
        word = text[at:end]
        if not word or (is_below and text[end : end + 1] == b":"):
            return False
        is_odd = looks.is_odd(word)
        if is_odd and (b"(" in word or b"[" in word or kind == "spaced"):
            rest = text[at : self._line(at)].rstrip()
            if looks.is_call(word) or looks.is_call(rest) or _is_expression(word):
                return False
        if is_odd or b" " in word or (kind == "tight" and text[end : end + 1] not in b",)"):
            if not is_odd and _CODE.fullmatch(word):
                return False
            was_hidden = self._hide(name, at, end, least)
            if arrow := _CHANGED_TO.match(text, end):
                self._hide(name, *self._word(arrow.end()), least)
            return was_hidden
        margin = self._margin(start)
        rest = text[at : self._line(at)]
        is_alone = margin or is_below or (rest == word and kind == "colon")
        if kind == "tight" or name.secrecy <= Secrecy.IF_ODD or not is_alone:
            return False
        phrase = rest[: _END_OF_PHRASE.search(rest).start()]  # type: ignore[union-attr]
        if is_below and b" " in phrase:
            return False
        is_indented = kind == "spaced" and bool(margin and margin[1][-1:].isspace())
        if is_indented or _CODE.fullmatch(phrase) or looks.is_sentence(phrase):
            return False
        return not self._rules.name(word) and self._hide(name, at, at + len(phrase), least)

    def _cookies(self, at: int) -> bool:
        while cookie := _COOKIE.match(self._text, at):
            key, at = cookie[1].decode(), cookie.end()
            is_attribute = key.lower() in ("path", "domain", "expires", "max-age", "samesite")
            if not (is_attribute or looks.is_setting(key, cookie[2])):
                self._hide(Name(key, Secrecy.ALWAYS), *cookie.span(2))
        self._done = max(self._done, at)
        return True

    def _inside(self, name: Name, at: int) -> bool:
        """Hide the strings of the list or object that starts here."""
        text, depth, key, was_hidden = self._text, 0, b"", False
        is_wrapper = text[at + 2 : at + 3] == b"$"
        if name.personal not in (None, "phone") and text[at] == ord("{") and not is_wrapper:
            return False
        if at < self._brackets_read or (name.secrecy == Secrecy.IF_RANDOM and not is_wrapper):
            return False
        done, is_outermost = self._done, b"\0" in text[at - 3 : at]
        for token in _IN_BRACKETS.finditer(text, at):
            if not (token[0][0] or is_outermost):
                break  # the text that holds the brackets ends before they close
            self._brackets_read = token.end()
            if token[2]:
                key = token[1][1:-1]
                if name.personal not in (None, "phone") and not key.startswith(b"$"):
                    self._brackets_read = at
                    break
            elif token[1]:
                is_jar = name.text.lower() == "cookies"
                is_setting = is_jar and looks.is_setting(key.decode("latin-1"), token[1][1:-1])
                is_other = name.personal and not _HOLDS_A_NUMBER.fullmatch(key)
                if not (is_setting or is_other or _DESCRIBING.fullmatch(key)):
                    name = name._replace(secrecy=Secrecy.ALWAYS) if is_jar else name
                    was_hidden |= self._hide(name, token.start() + 1, token.end() - 1)
            elif (depth := depth + (1 if token[0] in b"{[" else -1)) <= 0 or not token[0][0]:
                break
        self._done = done  # a stronger name may be nested inside
        return was_hidden

    def _below(self, start: int, at: int) -> Iterator[Range]:
        """The lines from `at` that are indented under the name at `start`."""
        text = self._text
        margin = self._margin(start)
        for _ in range(500 if margin else 0):
            line = _NEXT_LINE.match(text, at)
            if not line or (line[2] and _indent(line[1]) <= _indent(margin[1])):  # type: ignore[index]
                return
            at = line.end()
            if line[2]:
                yield line.span(2)

    def _nested(self, name: Name, start: int, at: int, least: Secrecy = Secrecy.IF_RANDOM) -> bool:
        """Hide the values that YAML nests under the name."""
        done, text = self._done, self._text
        lines = [] if name.personal or at < self._brackets_read else list(self._below(start, at))
        if not lines or not re.match(rb"[\w.-]+:(?: |$)", text[slice(*lines[0])]):
            return False
        for line in lines:
            value = _ENTRY.match(text, *line)
            if value and not looks.is_call(value[1]):
                self._hide(name, *value.span(1), least)
        self._done, self._brackets_read = done, lines[-1][1]
        return True

    def _record(self, name: Name, start: int, end: int, *, is_control: bool = False) -> None:
        """Hide the value of a record that has the name or flag in another of its fields.

        If the name is that of a form's control, the `text` that is typed there is its value.
        """
        text, depth = self._text, 0
        if text.endswith(b"Secret", 0, end) and _KIND.search(text, start - 9, start + 1):
            return self._kubernetes_secret(start, end)
        fields = []
        for token in reversed([*compiled(_IN_RECORD).finditer(text, max(0, start - 200), start)]):
            if not token[0][-1:].isalpha():
                break
            fields.append((token, 0))
        for token in compiled(_IN_RECORD).finditer(text, end, end + 800):
            if token[0][-1:].isalpha():
                fields.append((token, depth))
            elif (depth := depth + (1 if token[0] == b"{" else -1)) < 0 or len(token[0]) > 1:
                break
        for field, depth in fields:
            is_other = field[0].startswith(b"-") or (field[0] == b"text" and not is_control)
            joint = None if is_other else _JOINT.match(text, field.end())
            if joint and joint.lastgroup in ("colon", "tight", "spaced", "element"):
                if field[0] not in (b"default", b"result", b"data") and not depth:
                    sure = Secrecy.ALWAYS if name.secrecy == Secrecy.IF_SETTING else name.secrecy
                    self._value(name._replace(secrecy=sure), field.start(), joint)
                elif name.secrecy:
                    self._value(Name(name.text, Secrecy.IF_RANDOM), field.start(), joint)
        return None

    def _kubernetes_secret(self, start: int, end: int) -> None:
        """Hide the data of a Kubernetes Secret.

        The data may stand before or after its `kind`, but not beyond another object's.
        """
        text, name = self._text, Name("data", Secrecy.ALWAYS)
        following = _KIND.search(text, end)
        first = max(text.rfind(b"apiVersion", 0, start), text.rfind(b"kind", 0, start - 9), 0)
        self._brackets_read = 0
        for data in _DATA.finditer(text, first, following.start() if following else len(text)):
            joint = _JOINT.match(text, data.end())
            if joint and joint.lastgroup == "colon":
                if text.startswith(b"{", joint.end()):
                    self._inside(name, joint.end())
                else:
                    self._nested(name, data.start(), joint.end(), Secrecy.ALWAYS)

    def _near(self, name: Name, at: int) -> None:
        """Hide each generated word on this line and the next, up to the next field's name."""
        if not name.secrecy or name.text.lower() == "session":  # a word of everyday prose
            return
        text, limit = self._text, at + 300
        end = _NEAR.match(text, at, limit).end()  # type: ignore[union-attr]
        if below := _GOES_ON_BELOW.match(text, end):
            is_last_word = end == at and name.secrecy == Secrecy.ALWAYS
            end = _NEAR.match(text, below.end(), limit).end()  # type: ignore[union-attr]
            if is_last_word and self._word(below.end())[1] == end and b"(" not in text[at:end]:
                self._hide(name, below.end(), end, Secrecy.IF_ODD)
        first = self._near_read if at < self._near_read <= end else at
        for word in _NEAR_WORD.finditer(text, first, end):
            if word["key"]:
                if word.start() == at + 1 and re.fullmatch(rb"[a-z]+ed:\s", word[0]):
                    continue  # as in "API key provided:"
                return
            start, stop = self._word(word.start())
            self._near_read = word.end()
            if start >= self._done and text[start] != ord("%") and looks.is_key(text[start:stop]):
                self._hide(name, start, stop, Secrecy.IF_RANDOM)
        self._near_read = max(self._near_read, text.rfind(b",", first, end))

    def _column(self, name: Name, start: int, end: int) -> bool:
        """Hide a column's values, if the name is in a table's header."""
        if self._rows[0] < start < self._rows[1] or start < self._no_head:
            return False
        text, was_found = self._text, False
        for read in (self._in_lines, self._in_brackets, self._right_aligned):
            head, rows, least = read(start, end)
            # A row may start with its number, so columns are counted from the right.
            if (start, end) in head and all(_HEADING.fullmatch(text, *cell) for cell in head):
                column, done = head.index((start, end)) - len(head), self._done
                for cells in rows:
                    was_found, self._rows = True, (head[-1][1], cells[-1][1])
                    value = text[slice(*cells[column])]
                    if name.personal or b" " not in value or not looks.is_words(value):
                        self._hide_cell(name, cells[column], least, head)
                self._done = done
            if was_found:
                break
        return was_found

    def _hide_cell(self, name: Name, cell: Range, least: Secrecy, head: list[Range]) -> None:
        if name.personal == "name" and personal.says_person(self._text[head[0][0] : head[-1][1]]):
            name = name._replace(personal="person")
        if name.secrecy == Secrecy.IF_ODD and name.text.lower() != "pin":
            least = Secrecy.IF_RANDOM
        self._hide(name, *cell, least)

    def _in_lines(self, start: int, end: int) -> "_Table":
        text, stop = self._text, self._line(end)
        if stop - end == _LONGEST_LINE and not re.search(rb"[\])]", text[end:stop]):
            self._no_head = stop
        is_head = text[stop : stop + 1] in (b"\r", b"\n") and not text.startswith(b", ", end)
        is_head = is_head and bool(_A_SEPARATOR.search(text, max(0, start - 6), end + 6))
        for separator in _SEPARATORS[:-1] if is_head else ():
            before = _HEAD_START.match(text, max(0, start - 1000), start)
            head = self._cells(before.end() if before else 0, stop, separator)
            if len(head) > 1 and (start, end) in head:
                below = _NEXT_LINE.match(text, stop)
                # With no rule under it, this is a list of names, each beside its value.
                is_list = len(head) == 2 and head[0][0] == start and separator is not _SEPARATORS[2]
                if is_list and not (below and _RULE.fullmatch(below[0])):
                    break
                # Columns set apart by spaces may be no table at all.
                least = Secrecy.IF_ODD if separator is _SEPARATORS[-2] else Secrecy.ALWAYS
                return head, self._lines(stop, separator, len(head)), least
        return [], iter(()), Secrecy.NONE

    def _lines(self, at: int, separator: re.Pattern[bytes], width: int) -> Iterator[list[Range]]:
        while line := _NEXT_LINE.match(self._text, at):
            at = line.end()
            if not _RULE.fullmatch(line[0]):
                if len(cells := self._cells(line.start(1), at, separator)) < width:
                    return
                yield cells

    def _right_aligned(self, start: int, end: int) -> "_Table":
        """Read a table as pandas prints it, where columns may be only one space apart."""
        if self._text[start - 1] != ord(" "):
            return [], iter(()), Secrecy.NONE
        text, stop = self._text, self._line(end)
        indent = _INDENTED_HEAD.search(text, max(0, start - 300), start)
        first = indent.start(1) if indent and stop - end < 1000 else stop
        head = [word.span() for word in re.compile(rb"\S+").finditer(text, first, stop)]
        edges = [first, *(end for _, end in head)]

        def rows(at: int) -> Iterator[list[Range]]:
            while line := _NEXT_LINE.match(text, at):
                at, row = line.end(), text[line.start(1) : line.end()].decode(errors="ignore")
                if len(row) != stop - first or any(row[n - first] != " " for n in edges[1:-1]):
                    return
                cuts = [line.start(1) + len(row[: n - first].encode()) for n in edges]
                cuts[0] += len(row.partition(" ")[0].encode())  # the row's own label
                yield [_trimmed(text, *cell, _FRAME) for cell in pairwise(cuts)]

        return head if len(head) > 1 else [], rows(stop), Secrecy.IF_ODD

    def _in_brackets(self, start: int, end: int) -> "_Table":
        """Read a table whose column names stand in brackets before its rows.

        An example is `INSERT INTO t (a, b) VALUES (1, 2)`.
        """
        text, floor = self._text, max(0, start - 1000)
        opening = max(text.rfind(b"(", floor, start), text.rfind(b"[", floor, start))
        group = _GROUP.match(text, opening, end + 1000) if opening >= 0 else None
        if not (group and group.end() > end and _ROW.match(text, group.end())):
            return [], iter(()), Secrecy.NONE
        head = self._cells(*group.span(1), _SEPARATORS[-1])

        def rows(at: int) -> Iterator[list[Range]]:
            while row := _ROW.match(text, at):
                at, cells = row.end(), self._cells(*row.span(1), _SEPARATORS[-1])
                if len(cells) != len(head):
                    return
                # Whatever is neither quoted nor a number is code, or JSON's own.
                yield [
                    (a, b)
                    if text[a - 1] in b"\"'" or text[a - 1] < 7 or text[a:b].isdigit()
                    else (b, b)
                    for a, b in cells
                ]

        return head, rows(group.end()), Secrecy.ALWAYS

    def _cells(self, start: int, end: int, separator: re.Pattern[bytes]) -> list[Range]:
        text = self._text
        start, end = _trimmed(text, start, end, b" ")
        cuts = [at for cut in separator.finditer(text, start, end) if cut[1] for at in cut.span()]
        edges = iter([start, *cuts, end])
        return [_trimmed(text, *cell, _FRAME) for cell in zip(edges, edges, strict=True)]


_Table = tuple[list[Range], Iterator[list[Range]], Secrecy]


def _trimmed(text: bytes, start: int, end: int, signs: bytes) -> Range:
    value = text[start:end]
    start = end - len(value.lstrip(signs))
    return start, start + len(value.strip(signs))


def _indent(margin: bytes) -> int:
    return len(margin) - len(margin.rstrip(b" -"))


def _is_expression(word: bytes) -> bool:
    return looks.is_words(word) and bool(re.match(rb"[A-Za-z_]\w*[.(\[_]|[(\[{]", word))
