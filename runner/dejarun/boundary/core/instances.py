"""Tells apart the objects whose methods are tools, such as one table for each name.

An object's settings may differ between processes, or in each run. So a difference from the
recording counts only if another object of its class, alive now, fits the recording better, or if
the code was edited, as from `Table("orders")` to `Table("invoices")`.
"""

import gc
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePath
from typing import Any
from zlib import crc32

from dejarun.boundary.core.declarations import Agent, Tool
from dejarun.boundary.core.settings import settings
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import Rules, rules_from
from dejarun.trace.codec.objects import attributes, descendants

_MOST_TRAITS, _LONGEST = 16, 200
_PLAIN = (str, int, Enum, PurePath)
_LITERAL = r"""[,=]\s*(["'])([^"'\n]*)\1(?=\s*[,#])"""  # a string literal that is a whole argument
_GENERATED = re.compile(r"(?i)(?=[a-f]*\d)[\da-f]{8}")  # an id or a time, new in each run

# Each trait is a name, its value, and how often the code passes that value to the class.
Traits = tuple[tuple[str, str, int], ...]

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
        """If the recorded call was made on another object, say how that one differs."""
        entries = (code or "").split()
        recorded = {each[:4]: each[4:8] for each in entries}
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
                    return ", ".join(f"{name.strip('()')}: {value}" for name, value, _ in told)
            return None

        if search():
            gc.collect()  # it may be one that an earlier run made and dropped
            if found := search():
                return found
        # Unchanged code may pick another of its literals, but still has the recorded one.
        now = _literals(self._kind, self._tool, self._agent)
        gone = {it[:4] for it in entries if it[8:].isdecimal() and now[it[4:8]] < int(it[8:])}
        edited = (it for it in self._traits if it[2] and _hash(it[0]) in wrong & gone)
        return ", ".join(f"{name}: not {value}" for name, value, _ in edited) or None

    def _relatives(self) -> list[Any]:
        method = self._tool.target.rpartition(".")[2]
        owners = [kind for kind in self._kind.__mro__ if method in vars(kind)]
        kinds = list(descendants(owners[0] if owners else self._kind))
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


def _literals(kind: type, tool: Tool, agent: Agent | None) -> Counter[str]:
    """Count, by hash, the string literals that the tool's and agent's modules pass to a class."""
    return _literals_in(kind, *{each.get("__file__") or "" for each in _namespaces(tool, agent)})


@lru_cache(maxsize=64)
def _literals_in(kind: type, *files: str) -> Counter[str]:
    """Count such literals with regexes, since parsing would delay the agent's first call."""
    name, calls = re.escape(kind.__name__), []
    for file in files:
        with suppress(OSError):
            source = Path(file).read_text("utf-8", "replace")
            calls += re.findall(rf"{name}(?<!\w{name})\(((?:[^()]++|\([^()]*\))*+)\)", source)
    arguments = re.sub(r"\([^()]*\)", "_", ",".join(calls))  # drop the arguments of nested calls
    return Counter(_hash(text) for _, text in re.findall(_LITERAL, f",{arguments},"))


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
    variable = [("(variable)", min(names), 0)] if names else []
    written = _literals(kind := _class_of(target), tool, agent)
    found = (
        (name, value, written[_hash(value)] if written else 0)
        for name, value in islice(_attributes(target), _MOST_TRAITS)
    )
    traits = (("(class)", kind.__qualname__, 0), *variable, *found)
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
            if len(text) <= _LONGEST and not (_GENERATED.search(text) or _asks_model(name, text)):
                yield name, text


def _asks_model(name: str, text: str) -> bool:
    """Whether an attribute is a prompt or a model's name, which an eval is meant to try changed."""
    name = name.lower()
    is_prompt = name.endswith(("description", "instruction", "instructions", "prompt"))
    return is_prompt or ("model" in name and any(map(str.isdigit, text)))


def _state(value: object) -> dict[str, Any]:
    """An object's attributes, read without running any of its own code."""
    if type(value) is dict:
        return {key: it for key, it in islice(value.items(), _MOST_TRAITS) if type(key) is str}
    if issubclass(type(value), (type, Enum, PurePath, type(gc))):
        return {}
    return attributes(value)


@lru_cache(maxsize=256)
def _hashed(traits: Traits, rules: Rules) -> tuple[dict[str, str], str]:
    """Hash an object's traits.

    What redaction would hide is left out, since a hash of it could be guessed at.
    """
    shown = Redactor(rules).value({name: value for name, value, _ in traits})
    kept = [(_hash(name), _hash(text), n) for name, text, n in traits if shown.get(name) == text]
    code = " ".join(f"{name}{value}{count or ''}" for name, value, count in kept)
    return {name: value for name, value, _ in kept}, code


def _hash(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')) & 0xFFFF:04x}"
