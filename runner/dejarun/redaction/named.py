"""The value after a secret's name: where it ends, and whether it is a secret at all.

Where the end is in doubt the longer reading wins: half a secret is worse than none.
"""

import re
from collections.abc import Container, Iterator

from dejarun.redaction import looks, stand_ins, tables
from dejarun.redaction.escapes import BARRIER
from dejarun.redaction.forms import bare_word
from dejarun.redaction.labels import Label, labels
from dejarun.redaction.names import Secrecy
from dejarun.redaction.quoting import DOUBLE, SINGLE, strings_inside
from dejarun.redaction.rules import Rules
from dejarun.redaction.spans import NEXT_LINE, Range, rest_of_line

_MARGIN = rb"(?:[ \t\d>+|:#*`/;-]|\xe2\x86\x92|\xe2\x80\xa2|\.(?= ))"  # numbers, quote marks, diffs
_LINE_START = re.compile(
    rb"(?:[\w./-]+[:-]\d+[:-]|[\w./-]*[./][\w.-]+:)?%s*+(?P<bold>(?<=\*\*)[\w ]{1,30} )?" % _MARGIN
    + rb"(?P<command>(?i:export|set|setenv|env|arg|declare -x|readonly|local|\$) +)?_*"
)
_IN_MARGIN = re.compile(_MARGIN + b"*")
_GREP = re.compile(rb"^[\w./-]+[:-]\d+[:-]")
_END_OF_VALUE = re.compile(
    rb"[ \t]+(?:#\s|// |&&|\|\|? |\\$|[\w.-]+=[^\s=])|;? *$|\s{2,}|</\w+>|<br|, [\w-]+: "
)
_NEXT_FIELD = re.compile(rb"&(?:amp;)?[a-z_][\w.%\[\]-]*=|[;,] ?(?:[A-Z]?[a-z_]{2,}[ _]?){1,3}=")
_NEXT_WORD = re.compile(rb" +([^\s\x00\"'\\]+)")
_OPENING = re.compile(
    rb"""(?:(?:[A-Za-z_][\w.:]{0,30}|\[\]byte)?\(\s*)?(?:[bBrRfuLN@$]|rb|br)?(\"\"\"|'''|["'`])"""
)
_CARRIED_ON = re.compile(rb"\\\r?\n[ \t]*(?:\d+\t *)?")
_WRAPPED = re.compile(rb"""\\?\r?\n%s*?(?=["'`])|%s""" % (_MARGIN, _CARRIED_ON.pattern))
_HERE_DOCUMENT = re.compile(
    rb"""<<[<~-]?["']?([A-Z]{2,20})["']?\r?\n[ \t]*([^\x00]*?)(?:\r?\n%s*\1\b|\x00|\Z)""" % _MARGIN
)
_CONTINUED = re.compile(rb"""\s*(?:[+.\\]\s*)?(?=["'][^\s:,])""")
_SHELL_WORD = re.compile(
    rb"""(?:'[^'\n\x00]*'|"(?:[^"\\\n\x00]|\\.)*"|\\.|[^\s"'\\\x00,;)&|>/])++"""
)
_NUMBER = re.compile(rb"\d{3,}(?![\w.])")
_SCHEME = re.compile(rb"(?i:bearer|basic|token|bot|apikey|digest) +(?=\S)")
_COOKIE = re.compile(rb"""(?:; ?)?([\w.-]+)=("[^"\x00]*"|[^\s;"'\\\x00]*)""")
_COOKIE_ATTRIBUTE = re.compile(rb"(?i)path|domain|expires|max-age|samesite")
_BLOCK = re.compile(rb"(?:!!?\w+ +)?[|>][+-]?\d?[+-]?[ \t]*(?:#[^\r\n\x00]*)?(?=\r?\n)")
_ENTRY = re.compile(rb"(?:- +)?(?:[\w.-]+:(?: +|$))?")
_TYPE_OR_CODE = re.compile(
    rb"(?:str|string|bytes|int|bool|boolean|number|float|[Aa]ny|String|SecretStr|Text|text|object"
    rb"|dict|list|pass|return|break|continue|raise)\b(?![-@!$]).*|(?:self|this|process|os|req)\..*"
    rb"|.*[,;(\[{:]|.* [|=] .*"
)
_NAME = re.compile(rb"[a-z]+(?:_[a-z]+|[A-Z][a-z]{2,})*\d?|[A-Z_]+")
_CLOSERS = {ord(")"): b"(", ord("]"): b"[", ord("}"): b"{"}


def find(data: bytes, rules: Rules, known: Container[bytes], *, outermost: bool) -> Iterator[Range]:
    """A range that reaches the end of `data` may go on beyond it.

    In the `outermost` reading, which is JSON, only its own keys and pairs are names.
    """
    reader, found = _Reader(data, rules, known), list(labels(data, rules))
    heads = [] if outermost else [label for label in found if label.joint == "column"]
    for label, (start, end) in tables.find(data, heads):
        if end == len(data) or _fits(label, data[start:end], rules):
            yield start, end
    for label in found:
        if label.joint == "column" or label.value < reader.done:
            continue
        if outermost and not _is_json(data, label):
            continue
        if (
            label.name == "token"
            and b"logprob" in data[max(0, label.start - 120) : label.value + 120]
        ):
            continue
        is_cookie = label.name.lower().endswith("cookie")
        is_header = is_cookie and label.joint == "colon" and _COOKIE.match(data, label.value)
        for start, end in [(label.value, label.value)] if is_header else reader.values(label):
            if is_cookie and _COOKIE.match(data, start):
                yield from reader.cookies(start)
                continue
            reader.done = max(reader.done, end)
            scheme = _SCHEME.match(data, start, end)
            start = scheme.end() if scheme else start
            if end == len(data) or _fits(label, data[start:end], rules):
                yield start, end


def _is_json(data: bytes, label: Label) -> bool:
    joint = data[label.start : label.value].rstrip()
    is_real = joint.endswith((b'":', b'",')) and joint[-3:-2] != b"\\"
    return is_real and data[label.value : label.value + 1] != b"'"


def _fits(label: Label, value: bytes, rules: Rules) -> bool:
    if looks.is_empty(value) or looks.is_placeholder(value):
        return False
    if label.secrecy is Secrecy.IF_DIGITS:
        return sum(map(value.count, b"0123456789")) >= 4 and len(value) <= 42
    if looks.is_date(value):
        return rules.is_own_field(label.name)
    if label.name.lower().endswith("pwd") and re.fullmatch(rb"(?:/[\w.@ -]+)+/?", value):
        return label.name.upper() not in ("PWD", "OLDPWD") and not looks.is_words(value)
    is_constant = label.secrecy is Secrecy.IF_SETTING and label.joint == "spaced"
    return looks.is_generated(value) if label.secrecy is Secrecy.IF_RANDOM or is_constant else True


class _Reader:
    """Reads the values in one reading of a text, from left to right."""

    def __init__(self, data: bytes, rules: Rules, known: Container[bytes]) -> None:
        self._data, self._rules, self._known = data, rules, known
        self.done = 0

    def values(self, label: Label) -> list[Range]:
        data, at = self._data, label.value
        match label.joint:
            case "part":
                return [rest_of_line(data, at)] if b'name="' in self._before(label.start) else []
            case "element":
                return self._element(label)
            case "cell":
                return self._cell(label)
            case "literal":
                return self._literal(label)
            case "key":
                return self._after_key(label)
        line = _LINE_START.fullmatch(self._before(label.start))
        if label.joint == "word":
            return self._after_word(label, line)
        if document := _HERE_DOCUMENT.match(data, at):
            return [document.span(2)]
        if below := (_WRAPPED if label.joint == "spaced" else _CARRIED_ON).match(data, at):
            at = label.value = below.end()
        if opening := _OPENING.match(data, at):
            if quoted := self._quoted(label, opening, whole_line=bool(line)):
                return quoted
            if opening.start(1) == at:
                return []
        if (
            data[at : at + 1] in b"[{"
            and label.joint != "tight"
            and (inside := self._inside(label))
        ):
            return inside
        if line and label.joint != "option":
            return self._to_line_end(label, line)
        return self._in_line(label)

    def cookies(self, at: int) -> Iterator[Range]:
        while cookie := _COOKIE.match(self._data, at):
            name, value, at = cookie[1], cookie[2], cookie.end()
            if not (_COOKIE_ATTRIBUTE.fullmatch(name) or looks.is_setting(name.decode(), value)):
                quotes = value.startswith(b'"')
                yield cookie.start(2) + quotes, at - quotes
        self.done = max(self.done, at)

    def _before(self, at: int) -> bytes:
        """What precedes this place on its line."""
        text = self._data[max(0, at - 120) : at]
        return text[max(map(text.rfind, (b"\n", b"\r", BARRIER))) + 1 :]

    def _after_key(self, label: Label) -> list[Range]:
        data, at = self._data, label.value
        before = self._before(label.start)
        if b"'\"" in data[label.start : at]:  # quoted inside the key
            before = before.removesuffix(b"'")
        is_whole_key = re.search(rb"""["'](?:[\w-]+[ :/]|[$@_.-]*)$""", before)
        if not is_whole_key:  # a question or a prompt that ends in the word
            label.secrecy = min(label.secrecy, Secrecy.IF_RANDOM)
            if _is_in_string(before, data[at : at + 1]) and data[at + 1 : at + 2] in b")],":
                return []
        if data[at : at + 1] in b"[{":
            return self._inside(label)
        if value := DOUBLE.match(data, at) or SINGLE.match(data, at):
            return [value.span(1)]
        if number := _NUMBER.match(data, at):
            return [number.span()]
        opening = _OPENING.match(data, at)
        return self._quoted(label, opening, whole_line=False) if opening else []

    def _inside(self, label: Label) -> list[Range]:
        """The strings of a list or an object."""
        if label.secrecy is Secrecy.IF_RANDOM and not self._data.startswith(b'{"$', label.value):
            return []
        strings, end = strings_inside(self._data, label.value)
        if end == len(self._data):
            return [(label.value, end)]
        if label.joint != "key" and not strings:
            return []
        self.done = end
        is_jar = label.name.lower() == "cookies"
        return [
            (start, stop)
            for key, (start, stop) in strings
            if not (is_jar and looks.is_setting(key.decode("latin-1"), self._data[start:stop]))
        ]

    def _literal(self, label: Label) -> list[Range]:
        data = self._data
        value = DOUBLE.match(data, label.value) or SINGLE.match(data, label.value)
        # It may as well be two names in a schema, or a stream's ("token", text).
        if not value or (label.name == "token" and not looks.is_generated(value[1])):
            return []
        text = _SCHEME.sub(b"", value[1], 1)
        before, after = self._before(label.start), data[value.end() : value.end() + 2]
        if before.endswith((b'"-', b'"--', b"'-", b"'--")):  # a command, as a list of words
            return [] if text.startswith(b"-") else [value.span(1)]
        is_pair = after.startswith((b")", b"]", b"}]")) and re.search(rb"""[(\[:]b?["']$""", before)
        if is_pair and looks.is_odd(text) and not _NAME.fullmatch(text):
            return [value.span(1)] if label.secrecy > 1 or looks.is_generated(text) else []
        is_list = data[label.start : label.value].rstrip().endswith(b",") and not is_pair
        return [value.span(1)] if looks.is_generated(text) and not is_list else []

    def _element(self, label: Label) -> list[Range]:
        data, at = self._data, label.value
        if not re.search(rb"<(?:\w+:)?$|<key>$", self._before(label.start)):
            return []
        closing = b"]]>" if data.endswith(b"[CDATA[", 0, at) else b"<"
        text = re.compile(rb"\s*([^\x00]*?)\s*(?:%s|\x00|\Z)" % re.escape(closing)).match(data, at)
        if text and (
            text.end() == len(data) or data.startswith((b"</", b"]]>"), text.end() - len(closing))
        ):
            return [text.span(1)]
        self.done = text.end() if text else at
        return []

    def _cell(self, label: Label) -> list[Range]:
        """Beside the name. Under it, in a table's head, stands the next column's name."""
        before = self._before(label.start).rstrip(b" *`")
        start, end = rest_of_line(self._data, label.value)
        value = re.split(rb" \||\|$|</td>", self._data[start:end], maxsplit=1)[0].rstrip()
        if value.startswith((b"`", b"**")):
            start, value = start + len(value) - len(value.lstrip(b"`*")), value.strip(b"`*")
        is_value = not looks.is_words(value) or (looks.is_odd(value) and b" " not in value)
        return [(start, start + len(value))] if is_value and before.endswith((b"|", b">")) else []

    def _after_word(self, label: Label, line: re.Match[bytes] | None) -> list[Range]:
        """`ENV NAME value`, `PASSWORD 'value'` and "the password is value"."""
        data, at = self._data, label.value
        if (line and line["command"] and label.name.isupper()) or label.name == "requirepass":
            opening = _OPENING.match(data, at)
            if opening:
                return self._quoted(label, opening, whole_line=False)
            return self._to_line_end(label, line) if line else []
        if opening := _OPENING.match(data, at):
            found = self._quoted(label, opening, whole_line=False) if opening.start(1) == at else []
            is_sure = label.name == "PASSWORD"
            return [each for each in found if is_sure or not looks.is_words(data[slice(*each)])]
        word = _less_punctuation(bare_word(data, at), b".,;:")
        is_stated = data.endswith((b" is ", b" is: "), 0, at) and label.secrecy is Secrecy.ALWAYS
        is_value = looks.is_generated(word) or (is_stated and re.fullmatch(rb"\w*\d\w*", word))
        is_value = is_value and len(word) > 3 and not (looks.is_call(word) or b"=" in word[:-2])
        return [(at, at + len(word))] if is_value and not stand_ins.IN_BYTES.match(word) else []

    def _quoted(self, label: Label, opening: re.Match[bytes], *, whole_line: bool) -> list[Range]:
        data, quote, start = self._data, opening[1], opening.end()
        may_close = data[start : start + 1] in b" \t\r\n)]},:;.+%\x00"
        is_bare = opening.start(1) == label.value
        if is_bare and may_close and _is_in_string(self._before(label.start), quote):
            return []  # as in input("Password: ")
        end = _closing(data, start, quote)
        if end == len(data):
            return [(start, end)]
        line_end = rest_of_line(data, start)[1]
        if data[end] == BARRIER[0] or (end > line_end and not whole_line and len(quote) == 1):
            return [(start, line_end)] if quote != b"`" or whole_line else []
        after = end + len(quote)
        if b"(" in opening[0]:  # SecretStr("…") holds the value, and getenv("…") only its name
            is_wrapper = re.match(rb"Secret|String|\[\]byte|\(", opening[0])
            is_value = is_wrapper or looks.is_generated(data[start:end])
            if not is_value or (not is_wrapper and looks.is_words(data[start:end])):
                return []
        elif label.joint in ("tight", "option", "colon", "word") and len(quote) == 1:
            word = _SHELL_WORD.match(data, opening.start(1))  # 'it'\''s', or YAML's 'it''s'
            goes_on = re.match(rb"""["'\\\w]""", data[after : after + 1])
            if word and word.end() > after and goes_on and (word[0].endswith(quote) or whole_line):
                return [(start, word.end() - word[0].endswith(quote))]
        found = [(start, end)]
        while label.joint == "spaced" and (more := _CONTINUED.match(data, after)):
            if b"\n" in more[0] and not more[0].strip() and b"(" not in opening[0]:
                break
            quote = data[more.end() : more.end() + 1]
            end = _closing(data, more.end() + 1, quote)
            if not data.startswith(quote, end):
                break
            found.append((more.end() + 1, end))
            after = end + 1
        return found

    def _to_line_end(self, label: Label, line: re.Match[bytes]) -> list[Range]:
        """A setting on a line of its own, where nothing has to be quoted."""
        data, (start, end) = self._data, rest_of_line(self._data, label.value)
        if end == len(data):
            return [(start, end)]
        if label.joint == "colon" and (start == end or _BLOCK.match(data, start)):
            return self._block(label, end, is_text=start < end)
        rest = data[start:end]
        if label.joint == "colon" and rest.startswith(b"**") and rest.rstrip().endswith(b"**"):
            start, rest = start + 2, rest.rstrip()[2:-2]
        value = rest[: _END_OF_VALUE.search(rest, 1 if rest else 0).start()]  # type: ignore[union-attr]
        is_variable = label.name.isupper() or bool(line["command"])
        if label.joint == "tight" and not is_variable:
            is_in_file = data[end] != BARRIER[0] or data.endswith(b"\n", 0, label.start)
            field = _NEXT_FIELD.search(value)
            if field and not (is_in_file and field[0].startswith(b"&") and len(field[0]) < 6):
                value = value[: field.start()]
        if line[0].count(b"`") % 2 and b"`" not in data[label.start : start]:
            value = value.rpartition(b"`")[0] or value
        value = value[: self._length_of_phrase(value)]
        if self._is_code(label, value, rest, is_indented=line[0][-1:].isspace()):
            return []
        if label.joint == "colon" and value == rest and b" " in value:  # YAML folds a long line
            folded = self._lines_below(label, end)
            if folded and not any(re.match(rb"- |[\w.-]+:", data[a:b]) for a, b in folded):
                return [(start, folded[-1][1])]
        return [(start, start + len(value))]

    def _length_of_phrase(self, value: bytes) -> int:
        """A passphrase goes whole, but plain words after a generated secret are no part of it."""
        scheme = _SCHEME.match(value)
        at = scheme.end() if scheme else 0
        first, _, rest = value[at:].partition(b" ")
        for word in (first, first.rstrip(b".,;)")):
            if word in self._known or stand_ins.IN_BYTES.fullmatch(word):
                return at + len(word) if looks.is_words(rest) else len(value)
        is_whole = scheme or (len(first) >= 16 and not looks.is_words(first))
        return at + len(first) if is_whole and looks.is_words(rest) else len(value)

    def _is_code(self, label: Label, value: bytes, rest: bytes, *, is_indented: bool) -> bool:
        if looks.is_call(value) or looks.is_call(rest.strip()):
            return True
        if value.startswith((b"${", b"{{")) and looks.is_placeholder(value.split()[0]):
            return True
        if not looks.is_words(value) or stand_ins.IN_BYTES.match(value):
            return False
        if label.joint == "colon":
            return bool(_TYPE_OR_CODE.fullmatch(rest.strip())) or looks.is_sentence(value)
        if label.joint != "spaced":  # only an argument on a line of its own
            return not label.name.isupper() and rest.rstrip().endswith((b",", b")"))
        if re.fullmatch(rb"[\w!@#$-]*[\d!@#$][\w!@#$-]*", value):
            return False
        is_plain = re.fullmatch(rb"[\w -]+", rest.strip()) and not _TYPE_OR_CODE.fullmatch(value)
        return is_indented or not is_plain or bool(self._rules.secrecy(value.decode()))

    def _lines_below(self, label: Label, at: int) -> list[Range]:
        """The text of the lines that are indented under the name."""
        data, before = self._data, self._before(label.start)
        column = len(_GREP.sub(b"", before))
        found: list[Range] = []
        while line := NEXT_LINE.match(data, at):
            at, text = line.end(), _GREP.sub(b"", line[1])
            margin = _IN_MARGIN.match(text).end()  # type: ignore[union-attr]
            if margin >= len(text) <= column + 1 and at < len(data):
                continue
            if at < len(data) and (margin < column or text[column : column + 1] not in b" \t-"):
                break
            found.append((at - len(text[column:].lstrip()), at))
        return found

    def _block(self, label: Label, at: int, *, is_text: bool) -> list[Range]:
        """YAML's block of text, or what it nests under the name."""
        data, lines = self._data, self._lines_below(label, at)
        if not lines:
            # A model puts the value on the next line, perhaps in a block of code.
            below = re.compile(rb"\s*(?:```\w*\s*)?`?([^\s`\x00\"']+)`?(?=[\r\n\x00])").match(
                data, at
            )
            is_value = (
                below and looks.is_generated(below[1]) and not re.search(rb"[:=].", below[1][:-2])
            )
            return [below.span(1)] if below and is_value else []
        if is_text or lines[-1][1] == len(data):
            return [(lines[0][0], lines[-1][1])]
        found = []
        for start, end in lines:
            entry = _ENTRY.match(data, start, end)
            start = entry.end() if entry else start
            if (
                data[start : start + 1] in b"\"'"
                and data[end - 1] == data[start]
                and end - start > 1
            ):
                start, end = start + 1, end - 1
            value = data[start:end]
            is_scalar = len(lines) == 1 and start - lines[0][0] < 2 and not looks.is_call(value)
            is_scalar = is_scalar and not (
                _TYPE_OR_CODE.fullmatch(value) or looks.is_sentence(value)
            )
            if is_scalar or (looks.is_generated(value) and not looks.is_call(value)):
                found.append((start, end))
        return found

    def _in_line(self, label: Label) -> list[Range]:
        """A value with other text on its line: in a URL, a command, a log or a sentence."""
        data, lead = self._data, self._data[label.start - 1 : label.start]
        scheme = _SCHEME.match(data, label.value)
        start = scheme.end() if scheme else label.value
        word = bare_word(data, start)
        if len(word) > 200:
            self.done = start + min(len(word), (word + b"&").find(b"&"))
        if start + len(word) == len(data):
            return [(start, len(data))]
        before = self._before(label.start)
        if label.joint == "tight" and re.search(rb"[?&](?:amp;)?(?:[\w.-]+(?:\[|%5B))?$", before):
            word = re.split(rb"&(?=amp;|[\w.%\[\]-]*(?:[=&]|$))", word, maxsplit=1)[0]
        elif label.joint == "tight" and before.rstrip().endswith(b";") and b"=" in before:
            word = _in_connection_string(data, start) or word
        elif not label.name.isupper() and lead != b"-" and (field := _NEXT_FIELD.search(word)):
            word = word[: field.start()]
        word = word.removesuffix(b":") if word.endswith(b"):") else word  # a function's head
        is_argument = word.endswith((b",", b")"))
        word = _less_punctuation(word, b",;" if label.joint in ("tight", "option") else b".,;:*`")
        if before.count(b"`") % 2:
            word = word.rpartition(b"`")[0] or word
        if looks.is_call(word) or (label.joint == "option" and word.startswith(b"-")):
            return []
        end = start + len(word)
        if (
            looks.is_words(word)
            and not scheme
            and not self._is_plain_value(label, word, is_argument)
        ):
            return []
        while label.joint == "colon" and (more := _NEXT_WORD.match(data, end)):
            if not looks.is_generated(more[1]) or re.search(rb"[:=@]|redacted", more[1]):
                break
            end = more.end()
        return [(start, end)]

    def _is_plain_value(self, label: Label, word: bytes, is_argument: bool) -> bool:
        """Whether ordinary words here are a value, and not prose or a variable's name."""
        if stand_ins.IN_BYTES.match(word) or (word.isdigit() and len(word) > 2):
            return True
        if re.match(rb"[A-Za-z_]\w*[.(\[][A-Za-z_]|[(\[{]", word) or word.endswith((b"(", b"[")):
            return False
        if label.joint == "tight":
            is_name = self._rules.secrecy(word.decode("latin-1")) and is_argument
            return not is_name and not (is_argument and not looks.is_odd(word))
        if label.joint == "option":
            return not (
                word.isupper() or looks.is_sentence(word + b" x") or word in _AFTER_AN_OPTION
            )
        return looks.is_odd(word) and bool(re.search(rb"[\d!#$]", word) or len(word) >= 20)


_AFTER_AN_OPTION = (b"option", b"flag", b"argument", b"and", b"or", b"in", b"on", b"with")


def _is_in_string(before: bytes, quote: bytes) -> bool:
    """Whether the last such quote on the line opened a string."""
    at = before.rfind(quote)
    opens = re.search(rb"(?:^|[\s(\[{,:=+])[bfru]?$", before[:at])
    return at >= 0 and bool(opens) and before[at + 1 : at + 2] not in (b",", b")", b":")


def _closing(data: bytes, start: int, quote: bytes) -> int:
    """Where the string ends: at its quote, or with the text around it."""
    inside = rb"(?:[^%s\\\x00]++|\\[^\x00]|\\|(?!%s)%s)*+" % (quote[:1], quote, quote[:1])
    end = re.compile(inside).match(data, start).end()  # type: ignore[union-attr]
    # A repr of JSON doubles the backslash of a quote, which then seems to end its string.
    whole = DOUBLE.match(data, start - 1) if quote == b'"' else None
    return max(end, whole.end(1)) if whole else end


def _in_connection_string(data: bytes, start: int) -> bytes:
    found = re.compile(
        rb"\{(?:[^}\n\x00]|\}\})*\}|[^;\r\n\x00\"\\]*(?=;(?:[\w ]+=|[\s\x00\"']))"
    ).match(data, start)
    return found[0] if found else b""


def _less_punctuation(word: bytes, signs: bytes) -> bytes:
    """Without what belongs to the text around it: a comma, or a bracket that it did not open."""
    for _ in range(8):
        opener = _CLOSERS.get(word[-1]) if word else None
        if not word or not (
            word[-1] in signs or (opener and word.count(opener) < word.count(word[-1]))
        ):
            break
        word = word[:-1]
    return word
