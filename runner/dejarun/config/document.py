"""Reads a YAML file as a tree with line numbers, and edits it without changing its layout.

The tree is built from the parser's events, so that limits hold before anything is expanded.
"""

import codecs
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from dejarun.common.files import write_atomically
from dejarun.common.spec import Keys
from dejarun.common.text import shorten
from dejarun.errors import ConfigError
from dejarun.trace.storage.folder import is_url

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 500_000  # this and the next count each use of an alias
MAX_CHARACTERS = 32 * 2**20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_CURLY_QUOTED = re.compile("[\u201c\u2018\u201e].*[\u201d\u2019\u201c]")
_HASH = re.compile(r"([ \t]+)(#+)(?!#|TODO|FIXME|NOTE)( ?)(\S*)(.*)")
# The keys under which values are the user's own text, which may well hold a "#".
_FREE_TEXT = {
    *("says", "never_says", "args", "result", "reason", "input", "messages", "system"),
    *("body", "json", "form", "query", "params", "headers", "arguments", "env", "tags"),
}
_NUMBERED = re.compile(r"\b(?:order|ticket|invoice|booking|account|tracking|reference)$", re.I)
_TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep. Flatten it."
_NO_BREAK = "Use plain spaces: this line has no-break spaces."
_NO_TAB = "Indent with spaces: YAML allows no tab here."
_TAB = r"^[ -]*\t"
_HINTS = (
    (r"^(<{7}|={7}|>{7})", "Resolve this merge conflict."),
    (r"^```", "Remove the Markdown fence."),
    (_TAB, _NO_TAB),
    (r"^[ -]*\xa0|:\xa0", _NO_BREAK),
    (r"[:-] +(\*[^\w]|\*$|@|`|%)", "Put quotes around a value that starts with *, @, ` or %."),
    (r"[{\[].*(?<![\"'])\$\{", 'Inside { } or [ ], put quotes around "${NAME}".'),
    (r"[{\[].*\$[^\s\"']*\[", 'Inside { } or [ ], put quotes around a path such as "$.a[*]".'),
    (r'"[^"]*\\', "Between double quotes a backslash is an escape: use single quotes."),
    (r"\t", "Replace the tab with spaces."),
)


@dataclass(slots=True)
class Node:
    """A YAML value, with its line."""

    line: int
    value: "str | list[Node] | dict[str, Node]"
    plain: bool = False  # an unquoted scalar, which may be of any type
    key_lines: dict[str, int] = field(default_factory=dict)
    # The node's size, which is counted again for each alias of it.
    values: int = 1
    characters: int = 0
    depth: int = 0

    def child(self, key: str | int) -> "Node | None":
        if isinstance(self.value, dict):
            return self.value.get(key) if isinstance(key, str) else None
        if isinstance(self.value, list) and isinstance(key, int) and 0 <= key < len(self.value):
            return self.value[key]
        return None

    def written(self) -> Any:
        """Plain data, with every scalar as the text that the file holds."""
        if isinstance(self.value, dict):
            return {key: node.written() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.written() for node in self.value]
        return self.value


@dataclass(frozen=True)
class Document:
    """A parsed YAML file."""

    file: Path
    root: Node
    problems: tuple[str, ...] = ()  # problems that did not stop the parsing

    def line(self, keys: Keys) -> int:
        """The line of the deepest of these keys that the file holds."""
        node, line = self.root, self.root.line
        for key in keys:
            if (child := node.child(key)) is None:
                break
            node, line = child, node.key_lines.get(str(key), child.line)
        return line

    def place(self, *keys: str | int) -> str:
        return f"{shown(self.file)}:{self.line(keys)}"

    def written(self, *keys: str | int) -> Any:
        """Return the value at these keys with no variable expanded, or None."""
        node: Node | None = self.root
        for key in keys:
            node = node and node.child(key)
        return node and node.written()


def shown(file: Path) -> str:
    """The path as a user in the current folder would type it."""
    try:
        return str(file.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(file)


def shown_location(location: str) -> str:
    return location if is_url(location) else shown(Path(location))


def read_document(file: Path) -> Document:
    text = decode(read_bytes(file), file)
    try:
        return parse_document(text, file)
    except ConfigError as error:
        lines = text.split("\n")
        tabbed = [str(n) for n, line in enumerate(lines, 1) if re.match(_TAB, line)]
        if not tabbed:
            raise
        more = f" Lines that start with one: {shorten(', '.join(tabbed), 60)}"
        problem = f"{shown(file)}:{tabbed[0]}: this is not valid YAML. {_NO_TAB}"
        problem += more if len(tabbed) > 1 else ""
        # Retry with spaces for tabs, only to find the file's other problems.
        with suppress(ConfigError):
            document = parse_document(text.expandtabs(2), file)
            return replace(document, problems=(problem, *document.problems))
        raise error from None


def read_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"{shown(file)}: cannot be read ({error.strerror}). Check its path and permissions."
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{shown(file)}: is over {MAX_BYTES >> 20} MiB. Split it into several.")
    return data


def decode(data: bytes, file: Path) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{shown(file)}:{line}: this is not {encoding.removesuffix('-sig').upper()} text. "
            "Save the file as UTF-8."
        ) from None
    text = re.sub(r"\r\r?\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
    return re.sub(r"(?m)^ *+\t[ \t]*+$", "", text)  # YAML refuses a tab even on a blank line


def parse_document(text: str, file: Path) -> Document:
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ConfigError(
            f"{shown(file)}:{line}: holds the control character U+{ord(control[0]):04X}. Remove it."
        )
    builder = _Builder(iter(yaml.parse(text, Loader=_LOADER)), shown(file), text.split("\n"))
    try:
        root = builder.only_document()
    except yaml.MarkedYAMLError as error:
        builder.problems.append(_syntax_problem(error, text, shown(file)))
    except ConfigError as error:
        builder.problems.append(str(error))
    else:
        return Document(file, root, tuple(builder.problems))
    raise ConfigError("\n".join(builder.problems))


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    lines = text.split("\n")
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark] or [0]
    marks = [min(mark, len(text.rstrip("\n").split("\n")) - 1) for mark in marks]
    what = f"this is not valid YAML ({error.problem})."
    if "nesting depth" in what:  # the parser's own limit, reached while it looks ahead
        return f"{name}:{marks[0] + 1}: {_TOO_DEEP}"
    if "simple key" in (error.context or "") or "quoted scalar" in (error.context or ""):
        marks.reverse()  # the parser notices these late; the fault is where they began
    if marks[0] and ":\xa0" in lines[marks[0] - 1]:  # it made one scalar of both lines
        marks.insert(0, marks[0] - 1)
    for pattern, remedy in _HINTS:
        for mark in marks:
            if re.search(pattern, lines[mark][:1000]):
                return f"{name}:{mark + 1}: {what} {remedy}"
    return (
        f"{name}:{marks[0] + 1}: {what} Check the indentation, quotes and brackets here and just "
        'above, and put quotes around a value that holds ": ".'
    )


class _Builder:
    def __init__(self, events: Iterator[Any], name: str, lines: list[str]) -> None:
        self._events = events
        self._lines = lines
        self._keys: list[str] = []  # the keys that enclose the value being read
        self._name = name
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self._characters = 0
        self.problems: list[str] = []

    def only_document(self) -> Node:
        found: Node | None = None
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            node = self._node(next(self._events), 0)
            if node.plain and node.value == "":
                continue
            if found is not None:
                raise self._stop(event, 'a second document starts here. Remove the "---" line.')
            found = node
        return found or Node(1, {})

    def _node(self, event: Any, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        if event.tag and event.tag not in _HARMLESS_TAGS:
            raise self._stop(
                event, "YAML tags are not supported. Quote a value that starts with !."
            )
        values, characters = self._values, self._characters
        if isinstance(event, yaml.ScalarEvent):
            plain = event.tag != _TAG + "str" if event.tag else not event.style
            node = Node(_line(event), event.value, plain, characters=len(event.value))
            if plain and _CURLY_QUOTED.fullmatch(event.value):
                raise self._stop(event, "curly quotes do not quote in YAML. Use straight ones.")
            if not event.style:
                self._check_for_hash(event)
        else:
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = self._list(event, depth) if is_list else self._mapping(event, depth)
            node.values += self._values - values
            node.characters = self._characters - characters
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_for_hash(self, event: Any) -> None:
        """Catch a value that is cut short, since YAML takes " #1042" for a comment."""
        row, column = event.end_mark.line, event.end_mark.column
        line = self._lines[row] if row < len(self._lines) else ""
        found = _HASH.match(line, column)
        is_free_text = self._keys[-1:] == ["judge"] or not _FREE_TEXT.isdisjoint(self._keys)
        if found and _is_cut(event.value, found, is_free_text):
            start = shorten("".join(found.group(2, 3, 4)), 40)
            whole = shorten(f"{event.value}{line[column:]}".strip(), 200)
            self.problems.append(
                f'{self._name}:{row + 1}: YAML reads "{start}" as the start of a '
                f"comment. Put quotes around the value: {json.dumps(whole, ensure_ascii=False)}. "
                'If it is a comment, put two spaces before the "#" and one after it.'
            )

    def _alias(self, event: Any, depth: int) -> Node:
        if (node := self._anchors.get(event.anchor)) is None:
            raise self._stop(
                event,
                f'"*{event.anchor}" names no anchor that ends above it. '
                f'Define "&{event.anchor}" first, or put quotes around the value.',
            )
        self._count(event, node.values, node.characters, depth + node.depth)
        return node

    def _list(self, start: Any, depth: int) -> Node:
        items = [self._node(event, depth + 1) for event in self._until_end()]
        return Node(_line(start), items, depth=1 + max((item.depth for item in items), default=0))

    def _mapping(self, start: Any, depth: int) -> Node:
        entries: dict[str, Node] = {}
        lines: dict[str, int] = {}
        merged: list[Node] = []
        for event in self._until_end():
            key = self._node(event, depth + 1)
            if not isinstance(key.value, str):
                raise self._stop(event, "a key must be text. Put quotes around it.")
            if key.plain and key.value.lstrip("-").startswith("\xa0"):
                raise self._stop(event, f"this is not indented as it seems. {_NO_BREAK}")
            self._keys.append(key.value)
            value = self._node(next(self._events), depth + 1)
            self._keys.pop()
            if key.plain and key.value == "<<":
                merged += value.value if isinstance(value.value, list) else [value]
            elif key.value in entries:
                self.problems.append(
                    f'{self._name}:{_line(event)}: the key "{key.value}" is repeated '
                    f"(first on line {lines[key.value]}). Keep one of them."
                )
            else:
                entries[key.value], lines[key.value] = value, _line(event)
        for source in merged:
            if not isinstance(source.value, dict):
                raise self._stop(start, '"<<" merges mappings only. Write <<: *name.')
            for name, value in source.value.items():
                entries.setdefault(name, value)
                lines.setdefault(name, source.key_lines[name])
        deepest = max((value.depth for value in entries.values()), default=0)
        return Node(_line(start), entries, key_lines=lines, depth=1 + deepest)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if depth > MAX_DEPTH:
            raise self._stop(event, _TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise self._stop(
                event,
                f"with its aliases expanded the file passes {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS >> 20} MiB. Use fewer aliases, or split the file.",
            )

    def _stop(self, event: Any, message: str) -> ConfigError:
        return ConfigError(f"{self._name}:{_line(event)}: {message}")


def _is_cut(value: str, comment: re.Match[str], is_free_text: bool) -> bool:
    """Whether what YAML takes for a comment may well be the rest of the value."""
    gap, _, space, word, rest = comment.groups()
    is_number = word[:1].isdigit()
    if space or not word:  # a comment starts this way, but so does "Order # 1042"
        is_numbered = _NUMBERED.search(value) and (not word or any(map(str.isdigit, word)))
        return is_free_text and gap == " " and bool(is_numbered)
    if not value:
        return is_free_text or is_number or not rest.strip()
    is_text = value not in ("true", "false") and not value.replace(".", "").isdigit()
    return is_free_text and (is_number or (is_text and len(gap) == 1))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class UnsafeLayout(ConfigError):
    """A file's layout cannot be edited safely. The message holds the entry for a person to add."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML leaves 1e3 bare, which would be read back as a number.
        numeric = data.lstrip("-")[:1].isdigit() and "e" in data.lower()
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if numeric else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def append_case(file: Path, mapping: Mapping[str, Any]) -> None:
    """Add a case to a job's file, and keep its comments, layout and encoding.

    On a ConfigError the file is left as it was.
    """
    replace_file(file, with_case(read_bytes(file), file, mapping))


def with_case(data: bytes, file: Path, mapping: Mapping[str, Any]) -> bytes:
    text = decode(data, file)
    expected = parse_document(text, file).written()
    entry = _dump(mapping, flow=False)
    if isinstance(expected, dict) and expected.get("cases", "") in ("", "~", "null"):
        expected["cases"] = []
    try:
        expected["cases"].append(parse_document(entry, file).written(0))
        edited = _insert(text if text.endswith("\n") or not text else text + "\n", mapping)
        faithful = parse_document(edited, file).written() == expected
    except (ConfigError, yaml.YAMLError, AttributeError, TypeError):
        faithful = False
    if not faithful:
        raise UnsafeLayout(
            f'{shown(file)}: "cases" is laid out in a way that cannot be added to safely. '
            f"Add this to it yourself:\n{entry}"
        )
    return _encode_like(data, edited)


def _dump(mapping: Mapping[str, Any], *, flow: bool) -> str:
    return yaml.dump(
        dict(mapping) if flow else [dict(mapping)],
        Dumper=_Dumper,
        default_flow_style=flow,
        sort_keys=False,
        allow_unicode=True,
        width=2**30,
    )


def _insert(text: str, mapping: Mapping[str, Any]) -> str:
    root = next(filter(lambda node: node.value, yaml.compose_all(text, yaml.SafeLoader)), None)
    entries = root.value if root else []
    key, cases = next(((k, v) for k, v in entries if k.value == "cases"), (None, None))
    if key is None or cases is None:
        margin = " " * (entries[0][0].start_mark.column if entries else 0)
        return f"{text}{margin}cases:\n{_block(mapping, len(margin) + 2)}"
    if not isinstance(cases, yaml.SequenceNode) or not cases.value:
        start, end = cases.start_mark.index, cases.end_mark.index
        below = text.index("\n", end) + 1
        block = _block(mapping, key.start_mark.column + 2)
        return text[:start].rstrip(" ") + text[end:below] + block + text[below:]
    if cases.flow_style:
        end = cases.value[-1].end_mark.index
        return f"{text[:end]}, {_dump(mapping, flow=True).strip()}{text[end:]}"
    return _after_last_item(text, cases, mapping)


def _after_last_item(text: str, cases: yaml.SequenceNode, mapping: Mapping[str, Any]) -> str:
    lines = text.split("\n")[:-1]
    first = next(line for line in lines[cases.start_mark.line :] if line.lstrip().startswith("-"))
    margin = len(first) - len(first.lstrip())
    # The list's end mark is at the next key, so step back over that key's comments.
    end = min(cases.end_mark.line, len(lines))
    while not lines[end - 1].strip() or lines[end - 1].startswith("#"):
        end -= 1
    return "\n".join([*lines[:end], _block(mapping, margin).rstrip("\n"), *lines[end:], ""])


def _block(mapping: Mapping[str, Any], margin: int) -> str:
    lines = _dump(mapping, flow=False).split("\n")[:-1]
    return "".join(f"{' ' * margin}{line}\n" for line in lines)


def _encode_like(original: bytes, text: str) -> bytes:
    encoding = json.detect_encoding(original)
    if "\r\n" in original.decode(encoding):
        text = text.replace("\n", "\r\n")
    if original.startswith(codecs.BOM_UTF16_BE):
        return codecs.BOM_UTF16_BE + text.encode("utf-16-be")
    return text.encode(encoding)


def replace_file(file: Path, data: bytes) -> None:
    try:
        write_atomically(file, data)
    except OSError as error:
        raise ConfigError(
            f"{shown(file)}: cannot be written ({error.strerror}). Check its folder's permissions."
        ) from None
