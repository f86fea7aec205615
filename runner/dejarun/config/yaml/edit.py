"""Change a job file as a careful person would: comments, layout and encoding stay."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dejarun.common.files import write_atomically
from dejarun.config.yaml.document import decode, parse_document, read_bytes, shown
from dejarun.errors import ConfigError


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
    """Add a case to a job's file. On a ConfigError the file is left as it was."""
    replace_file(file, with_case(read_bytes(file), file, mapping))


def with_case(data: bytes, file: Path, mapping: Mapping[str, Any]) -> bytes:
    text = decode(data, file)
    expected = _written(text, file)
    entry = _dump(mapping, flow=False)
    if isinstance(expected, dict) and expected.get("cases", "") in ("", "~", "null"):
        expected["cases"] = []
    try:
        expected["cases"].append(_written(entry, file)[0])
        edited = _insert(text if text.endswith("\n") or not text else text + "\n", mapping)
        faithful = _written(edited, file) == expected
    except (ConfigError, yaml.YAMLError, AttributeError, TypeError):
        faithful = False
    if not faithful:
        raise UnsafeLayout(
            f'{shown(file)}: "cases" is laid out in a way that cannot be added to safely. '
            f"Add this to it yourself:\n{entry}"
        )
    return _encode_like(data, edited)


def _written(text: str, file: Path) -> Any:
    return parse_document(text, file).root.written()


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
    # The list's end mark is the next key, so step back over what introduces that key.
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
