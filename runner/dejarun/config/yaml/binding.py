"""A document, read as a spec.

YAML leaves `404` open: a name wants the text and a tool's argument wants the number. So each
scalar has a list of readings, and moves to its next one when the spec refuses the current one.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import ErrorDetails

from dejarun.config.specs.fields import Conflict
from dejarun.config.variables import Expansion, conceal, expand, secrets_in
from dejarun.config.yaml.complaints import choices, complain, is_optional
from dejarun.config.yaml.document import Document, Keys, Node

M = TypeVar("M", bound=BaseModel)

_MOST_PROBLEMS = 200
_MOST_SALVAGES = 16
_ABSENT = object()
_CONSTANTS = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# What an unset variable is read as, so that the rest of the spec loads. Nothing runs with one.
_STAND_INS = ("https://unset.invalid/", "unset:unset", "1", "1h", "every 1h", _ABSENT)


@dataclass
class Bound(Generic[M]):
    spec: M | None
    problems: list[str]
    unset: list[tuple[Keys, str]]  # where, and a message with the place
    secrets: set[str]
    faults: list[Keys] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)  # problems that no salvage brought about


@dataclass(slots=True)
class _Scalar:
    written: str
    readings: list[Any]
    expansion: Expansion | None = None


def bind(document: Document, model: type[M]) -> Bound[M]:
    return _Binder(document, model).bind()


def salvage(document: Document, model: type[M]) -> tuple[Document, Bound[M]]:
    """The file without its faulty entries, so that the rest can still be checked. Never to be run.

    Keys are compared only once each is sound, so conflicts between them come to light here.
    """
    conflicts: list[str] = []
    for _ in range(_MOST_SALVAGES):
        bound: Bound[M] = bind(document, _lenient(model))
        conflicts += bound.conflicts
        if bound.spec or not all(bound.faults) or len(bound.faults) > _MOST_PROBLEMS:
            break
        document = Document(document.file, _without(document.root, set(bound.faults)))
    return document, replace(bound, conflicts=conflicts)


@cache
def _lenient(model: type[BaseModel]) -> Any:
    """The model, with None for each required key that a file lacks."""
    fields: dict[str, Any] = {
        name: (Annotated[(known.annotation, *known.metadata, None)], None)
        for name, known in model.model_fields.items()
        if known.is_required()
    }
    return create_model(model.__name__, __base__=model, **fields)


def _conflict(error: ErrorDetails) -> Conflict | None:
    cause = error.get("ctx", {}).get("error")
    return cause if isinstance(cause, Conflict) else None


def _without(node: Node, faults: set[Keys]) -> Node:
    def kept(key: str | int, child: Node) -> Node:
        below = {keys[1:] for keys in faults if keys[0] == key}
        return _without(child, below) if below else child

    if isinstance(node.value, list):
        items = enumerate(node.value)
        return replace(node, value=[kept(n, item) for n, item in items if (n,) not in faults])
    assert isinstance(node.value, dict)
    entries = node.value.items()
    return replace(node, value={k: kept(k, child) for k, child in entries if (k,) not in faults})


class _Binder(Generic[M]):
    def __init__(self, document: Document, model: type[M]) -> None:
        self._document = document
        self._model = model
        self._open: dict[Keys, _Scalar] = {}  # scalars that are more than plain text
        self._guessed: set[Keys] = set()  # unset variables that stand for one of a few words
        self._problems: list[tuple[Keys, str]] = []
        self._bound: Bound[M] = Bound(None, list(document.problems), [], set())

    def bind(self) -> Bound[M]:
        while (errors := self._validate()) and self._read_again(errors):
            pass
        self._bound.faults = [keys for error in errors for keys in self._faults(error)]
        self._bound.problems += self._placed([*self._problems, *self._explain(errors)])
        conflicts = list(filter(self._is_written_conflict, errors))
        self._bound.conflicts = self._placed(self._explain(conflicts))
        return self._bound

    def _placed(self, problems: Iterable[tuple[Keys, str]]) -> list[str]:
        ordered = sorted(problems, key=lambda problem: self._document.line(problem[0]))
        return list(dict.fromkeys(f"{self._document.place(*at)}: {text}" for at, text in ordered))

    def _faults(self, error: ErrorDetails) -> list[Keys]:
        keys, conflict = self._locate(error), _conflict(error)
        return [keys + entry for entry in conflict.entries] if conflict else [keys]

    def _is_written_conflict(self, error: ErrorDetails) -> bool:
        """Whether an error is a conflict between keys that the file really has.

        It is not if the other key is there, faulty or misspelt, and was dropped by a salvage.
        """
        if not (conflict := _conflict(error)):
            return False
        node = self._document.root
        for step in self._locate(error):
            node = node.child(step) or node
        dropped = [key for key in node.key_lines if node.child(key) is None]
        return not get_close_matches(conflict.other, dropped, cutoff=0.8)

    def _validate(self) -> list[ErrorDetails]:
        data = self._data(self._document.root, ())
        try:
            context = {"folder": self._document.file.parent}
            self._bound.spec = self._model.model_validate(data, context=context)
        except ValidationError as error:
            return error.errors(include_url=False)
        return []

    def _data(self, node: Node, keys: Keys) -> Any:
        if isinstance(node.value, list):
            items = (self._data(item, (*keys, n)) for n, item in enumerate(node.value))
            return [None if item is _ABSENT else item for item in items]
        if isinstance(node.value, dict):
            entries = (
                (key, self._data(value, (*keys, key)))
                for key, value in node.value.items()
                if keys or not key.startswith("x-")  # a place for anchors
            )
            return {key: value for key, value in entries if value is not _ABSENT}
        if keys not in self._open:
            if "${" in node.value:
                self._open[keys] = self._expanded(node.value, keys)
            elif node.plain and not node.value and is_optional(self._model, keys):
                # A key with nothing after it is a key left out, even where null means something.
                self._open[keys] = _Scalar("", [_ABSENT])
            elif node.plain and (typed := _json_value(node.value)) is not node.value:
                self._open[keys] = _Scalar(
                    node.value, [typed, _ABSENT if typed is None else node.value]
                )
            else:
                return node.value
        return self._open[keys].readings[0]

    def _expanded(self, written: str, keys: Keys) -> _Scalar:
        try:
            expansion = expand(written, os.environ)
        except ValueError as error:
            self._problems.append((keys, str(error)))
            return _Scalar(written, [written, *_STAND_INS])
        for name, value in expansion.used.items():
            self._bound.secrets.update(secrets_in(name, value, keys))
        for name in dict.fromkeys(expansion.unset):
            message = f"the variable {name} is not set. Set it, or write ${{{name}:-default}}."
            self._bound.unset.append((keys, f"{self._document.place(*keys)}: {message}"))
        if expansion.unset:
            return _Scalar(written, [expansion.text, *_STAND_INS], expansion)
        return _Scalar(written, [expansion.text] if expansion.text else ["", _ABSENT], expansion)

    def _read_again(self, errors: list[ErrorDetails]) -> bool:
        refused = {keys for error in errors for keys in self._blamed(error)}
        movable = [self._open[keys] for keys in refused if len(self._open[keys].readings) > 1]
        for scalar in movable:
            del scalar.readings[0]
        return bool(movable)

    def _blamed(self, error: ErrorDetails) -> Iterator[Keys]:
        keys = self._locate(error)
        if error["type"] in ("extra_forbidden", "missing"):
            return
        if scalar := self._open.get(keys):
            unset = scalar.expansion and scalar.expansion.unset
            if unset and error["type"] == "literal_error" and keys not in self._guessed:
                words: list[Any] = choices(error["ctx"]["expected"])
                scalar.readings[1:] = words or [_ABSENT]
                self._guessed.add(keys)
            yield keys
        elif error["type"] == "value_error":  # a guess may be at odds with the keys beside it
            yield from (at for at in self._guessed if at[:-1] == keys)

    def _locate(self, error: ErrorDetails) -> Keys:
        """The keys in the file that lead to an error.

        An error's location also names union members, which the file does not hold.
        """
        node, keys = self._document.root, list[str | int]()
        for step in error["loc"][: -1 if error["type"] == "missing" else None]:
            if (child := node.child(step)) is not None:
                node = child
                keys.append(step)
        return tuple(keys)

    def _explain(self, errors: list[ErrorDetails]) -> Iterator[tuple[Keys, str]]:
        located = [(self._faults(error)[0], error) for error in errors]
        variables = [(at, s.written, s.expansion) for at, s in self._open.items() if s.expansion]
        for keys, message in complain(located[:_MOST_PROBLEMS], self._model):
            for at, written, expansion in variables:
                if at[: len(keys)] == keys:
                    message = conceal(message, written, expansion)
            yield keys, message
        if len(located) > _MOST_PROBLEMS:
            yield located[-1][0], "there are more problems in this file. Fix those above first."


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
