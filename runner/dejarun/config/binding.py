"""Read a YAML document as a spec, and put each of its problems into words.

Each mapping becomes its spec from the inside out. A faulty key takes its default and a faulty
item is left out, so that one mistake hides no other.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import NoneType
from typing import Any, Generic, TypeVar, get_args, get_origin

from pydantic import ValidationError, create_model
from pydantic_core import ErrorDetails

from dejarun.common.spec import Keys, Spec
from dejarun.config.document import Document, Node
from dejarun.config.names import did_you_mean
from dejarun.config.variables import Expansion, conceal, expand, secrets_in

S = TypeVar("S", bound=Spec)

_MOST_PROBLEMS = 200
_LEFT_OUT: Any = object()
_CONSTANTS = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WANTED = {
    "string": "text",
    "path": "a path",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "list": 'a list, as in [a, b] or with "- " before each item',
    "dict": 'a mapping of "key: value" lines',
    "model": 'a mapping of "key: value" lines',
}
_BOUNDS = {
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "string_too_long": "at most {max_length} characters long",
}


@dataclass
class Bound(Generic[S]):
    """A spec, and its file's problems. It must not run with any, or with unset variables."""

    spec: S | None
    problems: list[str]
    unset: list[tuple[Keys, str]]  # the path of each unset variable, and a message
    secrets: set[str]


def bind(document: Document, model: type[S]) -> Bound[S]:
    """Read a document as a spec.

    An item that is left out of the spec is taken out of the document too, so that both number the
    remaining items alike.
    """
    reader = _Reader(document)
    spec = reader.spec(document.root, [model], ())
    found = sorted(dict.fromkeys(reader.problems), key=lambda problem: problem[0])
    problems = [*document.problems, *(message for _, message in found)]
    if len(reader.problems) >= _MOST_PROBLEMS:
        problems.append(f"{document.place()}: this file may have more problems. Fix these first.")
    return Bound(None if spec is _LEFT_OUT else spec, problems, reader.unset, reader.secrets)


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._context = {"folder": document.file.parent}
        self._variables: dict[Keys, tuple[str, Expansion]] = {}  # as written, and expanded
        self._faulty: set[Keys] = set()  # the path of each fault, and all its prefixes
        self.problems: list[tuple[int, str]] = []  # with their lines
        self.unset: list[tuple[Keys, str]] = []
        self.secrets: set[str] = set()

    def spec(self, node: Node, models: list[type[Spec]], keys: Keys) -> Any:
        """The spec that a node holds, or _LEFT_OUT."""
        if (model := self._chosen(node, models, keys)) is None:
            return _LEFT_OUT
        if isinstance(node.value, dict):
            data = self._fields(node.value, model, keys)
        else:
            data = self._value(node, (), keys)  # some specs take a bare value
        try:
            spec = model.model_validate(data, context=self._context)
        except ValidationError as error:
            spec = self._without_faults(node, model, keys, data, error.errors())
        for message, at, other in () if spec is _LEFT_OUT else spec.conflicts():
            if (*keys, other) not in self._faulty:
                self._report((*keys, *at), message)
        return spec

    def _chosen(self, node: Node, models: list[type[Spec]], keys: Keys) -> type[Spec] | None:
        """The only model, or the one that the mapping's `type` names.

        An unset variable is a problem here, since without a type no other key can be read.
        """
        if len(models) == 1:
            return models[0]
        named = {get_args(each.model_fields["type"].annotation)[0]: each for each in models}
        given = written = str((node.child("type") or Node(0, "")).written())
        with suppress(ValueError):
            given = expand(written).text
        if given not in named:
            problem = f'"type" cannot be "{written}".' if given else 'the key "type" is missing.'
            self._report((*keys, "type"), f"{problem} {did_you_mean(given, named)}")
        return named.get(given)

    def _fields(self, entries: dict[str, Node], model: type[Spec], keys: Keys) -> dict[str, Any]:
        data, fields = {}, _types_by_key(model)
        for key, node in entries.items():
            if key in fields:
                value = self._value(node, fields[key], (*keys, key))
                if value is not _LEFT_OUT and (value or not _is_blank(node, value, model, key)):
                    data[key] = value
            elif (keys or not key.startswith("x-")) and len(self.problems) < _MOST_PROBLEMS:
                remedy = did_you_mean(key, fields)
                self._report((*keys, key), f'unknown key "{key}". {remedy}')
                # A misspelt key is one mistake, so the key that was meant is not also missing.
                meant = (name for name in fields if f'"{name}"' in remedy and name not in entries)
                self._faulty.update((*keys, name) for name in meant)
        return data

    def _value(self, node: Node, types: tuple[Any, ...], keys: Keys) -> Any:
        """Convert a node to plain data for pydantic, which gives text its key's type."""
        if isinstance(node.value, str):
            if "${" in node.value:
                return self._expanded(node.value, keys)
            typed = _json_value(node.value) if node.plain else node.value
            return typed if typed is None or Any in types else node.value
        models = [each for each in types if isinstance(each, type) and issubclass(each, Spec)]
        if isinstance(node.value, dict):
            if models:
                return self.spec(node, models, keys)
            data = {key: self._value(item, types, (*keys, key)) for key, item in node.value.items()}
            return data if Any in types else {k: v for k, v in data.items() if v is not None}
        if not (models and list in types):
            inner = () if models else types
            return [self._value(item, inner, (*keys, n)) for n, item in enumerate(node.value)]
        items = [(item, self.spec(item, models, (*keys, n))) for n, item in enumerate(node.value)]
        node.value = [item for item, spec in items if spec is not _LEFT_OUT]
        return [spec for _, spec in items if spec is not _LEFT_OUT]

    def _expanded(self, written: str, keys: Keys) -> str:
        try:
            expansion = expand(written)
        except ValueError as error:
            self._report(keys, str(error))
            return written
        self._variables[keys] = written, expansion
        for name, value in expansion.used.items():
            self.secrets.update(secrets_in(name, value, keys))
        for name in dict.fromkeys(expansion.unset):
            message = f"the variable {name} is not set. Set it, or write ${{{name}:-default}}."
            self.unset.append((keys, f"{self._document.place(*keys)}: {message}"))
        return expansion.text

    def _without_faults(
        self, node: Node, model: type[Spec], keys: Keys, data: Any, errors: list[ErrorDetails]
    ) -> Any:
        """Report a mapping's errors, and build its spec from the valid keys."""
        located = [((*keys, *_locate(node, error)), error) for error in errors]
        # Each member of a union has its own error, and the one that came closest is reported.
        for at, error in sorted(located, key=lambda pair: (-len(pair[0]), bool(_wanted(pair[1])))):
            self._report(at, _message(at, error))
        if not isinstance(data, dict):
            return _LEFT_OUT
        faults = {str(error["loc"][0]) for error in errors if error["loc"]}
        if not keys:  # check the rest of a file even if a required key is missing
            needed: Any = {key: (Any, None) for key in faults if _is_required(model, key)}
            model = create_model(model.__name__, __base__=model, **needed)
        with suppress(ValidationError):
            sound = {key: value for key, value in data.items() if key not in faults}
            return model.model_validate(sound, context=self._context)
        return _LEFT_OUT

    def _report(self, keys: Keys, message: str) -> None:
        """Note a problem, unless it follows from another one or from an unset variable."""
        is_unset = keys in self._variables and self._variables[keys][1].unset
        if not (is_unset or keys in self._faulty) and len(self.problems) < _MOST_PROBLEMS:
            for at, (written, expansion) in self._variables.items():
                if at[: len(keys)] == keys:
                    message = conceal(message, written, expansion)
            place = self._document.place(*keys)
            self.problems.append((self._document.line(keys), f"{place}: {message}"))
        self._faulty.update(keys[:length] for length in range(len(keys) + 1))


@cache
def _types_by_key(model: type[Spec]) -> dict[str, tuple[Any, ...]]:
    """Every type that each key's annotation mentions, such as list and str for list[str]."""

    def mentioned(annotation: Any) -> Iterator[Any]:
        yield get_origin(annotation) or annotation
        for argument in get_args(annotation):
            yield from mentioned(argument)

    return {key: tuple(mentioned(field.annotation)) for key, field in model.model_fields.items()}


def _is_required(model: type[Spec], key: str) -> bool:
    return model.model_fields[key].is_required()


def _is_blank(node: Node, value: Any, model: type[Spec], key: str) -> bool:
    """Whether a key counts as left out: it is empty, or is null where null is not allowed."""
    if value is None and model.model_fields[key].annotation is not Any:
        return not (node.value and NoneType in _types_by_key(model)[key])
    return value == "" and node.value != "" and not _is_required(model, key)  # as from ${NAME:-}


def _json_value(text: str) -> Any:
    """Give an unquoted value its type.

    Only JSON's own spellings are typed, so `no`, `007`, `1:30` and dates stay text.
    """
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if number := _NUMBER.fullmatch(text):
        if not number[1] and not number[2]:
            return int(text)
        if math.isfinite(value := float(text)):
            return value
    return text


def _locate(node: Node, error: ErrorDetails) -> Iterator[str | int]:
    """The keys that lead to an error. Its location also names union members, which are skipped."""
    for step in error["loc"]:
        if (child := node.child(step)) or error["type"] == "missing":
            node = child or node
            yield step


def _message(keys: Keys, error: ErrorDetails) -> str:
    kind, context, subject = error["type"], error.get("ctx", {}), _subject(keys)
    if kind == "missing":
        return f"the key {subject} is missing or empty. Add it, with a value."
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        if isinstance(given := error["input"], str):
            return f'{subject} cannot be "{given}". {did_you_mean(given, choices)}'
        return f"{subject} must be one of: {', '.join(choices)}."
    if kind in _BOUNDS:
        return f"{subject} must be {_BOUNDS[kind].format(**context)}."
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return f"{subject} is empty. Give it a value, or remove it."
    if wanted := _wanted(error):
        return f"{subject} must be {wanted}."
    return f"{subject}: {error['msg']}."


def _wanted(error: ErrorDetails) -> str | None:
    """The type that a value should have had, if its type is what is wrong with it."""
    if error["type"].endswith(("_type", "_parsing", "_number")):
        return _WANTED.get(error["type"].partition("_")[0])
    return None


def _subject(keys: Keys) -> str:
    if not keys:
        return "the file"
    if isinstance(keys[-1], int):
        return f"item {keys[-1] + 1} of {_subject(keys[:-1])}"
    return f'"{keys[-1]}"'
