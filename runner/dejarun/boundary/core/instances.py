"""Tells apart the objects whose methods are tools, such as one table for each name.

An object's settings may differ between processes, or in each run. So a difference from the
recording counts only if another object of its class, alive now, fits the recording better, or if
the code itself spells out the new value, as in `Table("invoices")`.
"""

import ast
import gc
import linecache
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any
from zlib import crc32

from dejarun.boundary.core.declarations import Agent, Tool
from dejarun.boundary.core.settings import settings
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import Rules, rules_from

_MOST_TRAITS, _LONGEST = 16, 200
_PLAIN = (str, int, Enum, PurePath)
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.ExceptHandler)
_GENERATED = re.compile(r"(?i)(?=[a-f]*\d)[\da-f]{8}")  # an id or a time, new in each run

Traits = tuple[tuple[str, str], ...]

_known: dict[int, tuple[Traits, object]] = {}  # by id; the second is a weak reference


class Instance:
    """An object that a tool was called on. A trace keeps its `code`."""

    def __init__(self, target: object, tool: Tool, agent: Agent | None) -> None:
        self._tool, self._agent = tool, agent
        self._kind = _class_of(target)
        self._is_class = target is self._kind
        self._traits = _traits_of(target, tool, agent)
        self._hashes, self.code = _hashed(self._traits, rules_from(settings.redact))

    def rival_for(self, code: str | None) -> str | None:
        """How another object differs from this one, if the recorded call was made on that."""
        recorded = {each[:4]: each[4:] for each in (code or "").split()}
        wrong = {key for key in recorded if self._hashes.get(key, recorded[key]) != recorded[key]}
        if not wrong:
            return None
        right = {key for key in recorded if self._hashes.get(key) == recorded[key]}

        def search() -> str | None:
            for other in self._relatives():
                rival = Instance(other, self._tool, self._agent)
                fits = {key for key in recorded if rival._hashes.get(key) == recorded[key]}
                if fits >= right and fits & wrong:
                    told = (each for each in rival._traits if _hash(each[0]) in fits & wrong)
                    return ", ".join(f"{name.strip('()')}: {value}" for name, value in told)
            return None

        if search():
            gc.collect()  # it may be one that an earlier run made and dropped
            if found := search():
                return found
        files = (str(each.get("__file__")) for each in _namespaces(self._tool, self._agent))
        written = {text for file in files for text in _literals(file, self._kind.__name__)}
        edited = (it for it in self._traits if _hash(it[0]) in wrong and it[1] in written)
        return ", ".join(f"{name}: not {value}" for name, value in edited) or None

    def _relatives(self) -> list[Any]:
        method = self._tool.target.rpartition(".")[2]
        owners = [kind for kind in self._kind.__mro__ if method in vars(kind)]
        kinds = owners[:1] or [self._kind]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        if self._is_class:
            return kinds
        gc.unfreeze()  # a worker freezes what it has imported, which hides it
        return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def instance_of(tool: Tool, bound: dict[str, Any], agent: Agent | None) -> Instance | None:
    target = bound.get(tool.signature.owner or "", tool.bound_to)
    with suppress(Exception):  # recording never breaks the agent
        return None if target is None else Instance(target, tool, agent)
    return None


def _namespaces(tool: Tool, agent: Agent | None) -> list[dict[str, Any]]:
    return [each.signature.namespace for each in (tool, agent) if each]


@lru_cache(maxsize=64)
def _literals(file: str, kind: str) -> set[str]:
    """The texts that a module passes to this class, but not in a branch, which may vary by host."""
    found: set[str] = set()
    with suppress(SyntaxError):  # the file has changed since it was imported
        nodes: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == kind:
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
                values = (each.value for each in given if isinstance(each, ast.Constant))
                found.update(value for value in values if isinstance(value, str))
            if not isinstance(node, _BRANCHES):
                nodes += ast.iter_child_nodes(node)
    return found


def _class_of(target: Any) -> type[Any]:
    kind: type[Any] = target if issubclass(type(target), type) else type(target)
    return kind


def _traits_of(target: object, tool: Tool, agent: Agent | None) -> Traits:
    """The traits that tell this object from others of its class.

    They are read once, as later calls may change them and a replay would not.
    """
    if known := _known.get(key := id(target)):
        return known[0]
    modules = _namespaces(tool, agent)
    names = [name for each in modules for name, it in list(each.items()) if it is target]
    variable = [("(variable)", min(names))] if names else []
    found = islice(_attributes(target), _MOST_TRAITS)
    traits = (("(class)", _class_of(target).__qualname__), *variable, *found)
    with suppress(TypeError):  # it takes no weak reference
        _known[key] = traits, weakref.ref(target, lambda _, forget=_known.pop: forget(key, None))  # type: ignore[misc]
    return traits


def _attributes(target: object) -> Iterator[tuple[str, str]]:
    """Yield an object's plain attributes, then those of the objects and dicts that it holds."""
    own = _state(target)
    held = ((f"{name}.{k}", v) for name, it in own.items() for k, v in _state(it).items())
    for name, value in (*own.items(), *held):
        if issubclass(type(value), _PLAIN):  # isinstance would make a lazy proxy load its object
            text = str(value)
            if len(text) <= _LONGEST and not _GENERATED.search(text):
                yield name, text


def _state(value: object) -> dict[str, Any]:
    """An object's attributes, read without running any of its own code."""
    if type(value) is dict:
        return {key: it for key, it in islice(value.items(), _MOST_TRAITS) if type(key) is str}
    if issubclass(type(value), (type, Enum, PurePath, type(gc))):
        return {}
    with suppress(TypeError):
        state: Any = object.__getstate__(value)
        return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    return {}


@lru_cache(maxsize=256)
def _hashed(traits: Traits, rules: Rules) -> tuple[dict[str, str], str]:
    """Hash an object's traits.

    What redaction would hide is left out, since a hash of it could be guessed at.
    """
    shown = Redactor(rules).value(dict(traits))
    hashes = {_hash(name): _hash(value) for name, value in traits if shown.get(name) == value}
    return hashes, " ".join(name + value for name, value in hashes.items())


def _hash(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')) & 0xFFFF:04x}"
