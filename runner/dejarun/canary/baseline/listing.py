"""Compare what an MCP server lists. Its JSON schemas are compared by what they allow."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from urllib.parse import unquote

from dejarun.canary.findings import breaking, notice
from dejarun.canary.response.page import describe_edit, plain_lines, same_words
from dejarun.common.paths import format_path
from dejarun.common.results import Finding

Entry = dict[str, Any]
_ANY = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_EXACT = ("pattern", "format", "multipleOf")
_DEEPEST = 12


def is_listing(value: Any) -> bool:
    groups = [value.get(key) for key in ("tools", "prompts")] if isinstance(value, dict) else [None]
    return all(type(g) is dict and all(type(x) is dict for x in g.values()) for g in groups)


def compare_listings(old: Entry, new: Entry) -> Iterator[Finding]:
    texts = old.get("instructions"), new.get("instructions")
    yield from changed_text("the text of the server's instructions", "$.instructions", *texts)
    for kind in ("tool", "prompt"):
        before, after = old.get(f"{kind}s", {}), new.get(f"{kind}s", {})
        for name in before | after:
            who, path = f'the {kind} "{name}"', format_path((f"{kind}s", name))
            if name not in after:
                gone = "tool_removed" if kind == "tool" else "prompt_removed"
                yield breaking(gone, f"{who} was removed", path=path)  # type: ignore[arg-type]
            elif name not in before:
                yield notice(
                    "tool_added" if kind == "tool" else "prompt_added", f"{who} is new", path=path
                )
            else:
                yield from _entries(who, path, before[name], after[name])


def _entries(who: str, path: str, old: Entry, new: Entry) -> Iterator[Finding]:
    texts = old.get("description"), new.get("description")
    yield from changed_text(f"the description of {who}", f"{path}.description", *texts)
    if old.get("read_only") and not new.get("read_only"):
        remedy = "If dejarun.configure lists it as a read, check that it still is one."
        yield breaking(
            "read_only_withdrawn", f"{who} no longer says that it only reads", remedy, path=path
        )
    yield from SchemaComparison(who, f"{path}.input", old.get("input"), new.get("input")).findings()
    if old.get("output"):
        outputs = old["output"], new.get("output")
        yield from SchemaComparison(who, f"{path}.output", *outputs, is_output=True).findings()


@dataclass
class Meaning:
    """What one schema allows. Those of its properties and items are read only when compared."""

    types: frozenset[str] = _ANY
    values: frozenset[str] | None = None  # as JSON, less null; None for any
    limits: dict[str, Any] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    parts: dict[str, Any] = field(default_factory=dict)  # by ".name", "[*]" or ".*"
    description: str = ""
    default: Any = None

    def both(self, other: "Meaning") -> "Meaning":
        values = [each for each in (self.values, other.values) if each is not None]
        return Meaning(
            self.types & other.types,
            reduce(frozenset.__and__, values) if values else None,
            other.limits | self.limits,
            self.required | other.required,
            _joined("allOf", self.parts, other.parts),
            self.description or other.description,
            other.default if self.default is None else self.default,
        )

    def either(self, other: "Meaning") -> "Meaning":
        sides = [each for each in (self, other) if each.types != {"null"}] or [self]
        objects = [each.required for each in sides if "object" in each.types] or [frozenset()]
        are_listed = all(each.values is not None for each in sides)
        return Meaning(
            self.types | other.types,
            frozenset().union(*(each.values or () for each in sides)) if are_listed else None,
            other.limits | self.limits,
            reduce(frozenset.__and__, objects),
            _joined("anyOf", self.parts, other.parts),
            "\n".join(sorted(filter(None, {self.description, other.description}))),
        )


def _joined(how: str, one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return one | other | {key: {how: [one[key], other[key]]} for key in one.keys() & other.keys()}


def meaning(schema: Any, root: Any, following: tuple[str, ...] = ()) -> Meaning:
    if not isinstance(schema, dict):
        return Meaning(frozenset() if schema is False else _ANY)
    found = _own(schema)
    if isinstance(reference := schema.get("$ref"), str) and reference not in following:
        found = found.both(meaning(_resolved(reference, root), root, (*following, reference)))
    for key in ("allOf", "anyOf", "oneOf"):
        if members := [meaning(each, root, following) for each in _listed(schema.get(key))]:
            found = found.both(reduce(Meaning.both if key == "allOf" else Meaning.either, members))
    if schema.get("nullable") is True:
        found.types |= {"null"}
    return found


def _own(schema: dict[str, Any]) -> Meaning:
    types = {*map(str, _listed(schema.get("type")))} or set(_ANY)
    types |= {"integer"} if "number" in types else set()
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    values = None
    if isinstance(listed, list):
        listed = [int(x) if isinstance(x, float) and x.is_integer() else x for x in listed]
        types &= {_TYPE_OF.get(type(x), "array" if type(x) is list else "object") for x in listed}
        values = frozenset(json.dumps(x, sort_keys=True) for x in listed if x is not None)
    properties = schema.get("properties")
    parts = {f".{k}": v for k, v in properties.items()} if isinstance(properties, dict) else {}
    for step, key in (("[*]", "items"), (".*", "additionalProperties")):
        if isinstance(schema.get(key), dict) and schema[key]:
            parts[step] = schema[key]
    return Meaning(
        frozenset(types),
        values,
        {key: schema[key] for key in (*_FLOORS, *_CEILINGS, *_EXACT) if key in schema},
        frozenset(f".{name}" for name in _listed(schema.get("required"))),
        parts,
        str(schema.get("description") or ""),
        schema.get("default"),
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def _resolved(reference: str, root: Any) -> Any:
    for step in unquote(reference).split("/")[1:] if reference.startswith("#") else [""]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = (
            root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else {}
        )
    return root


def changed_text(what: str, path: str, before: Any, after: Any) -> Iterator[Finding]:
    old, new = (plain_lines(str(text or "")) for text in (before, after))
    if not same_words(old, new):
        remedy = "The model reads this, so review it as a change to your prompt."
        detail = describe_edit(old, new)
        yield breaking("description_changed", f"{what} changed", remedy, path=path, detail=detail)


class SchemaComparison:
    """Two schemas of what a tool takes, or with `is_output`, of what it gives."""

    def __init__(self, owner: str, path: str, old: Any, new: Any, *, is_output: bool = False):
        self._owner, self._path, self._is_output = owner, path, is_output
        self._roots = old, new

    def findings(self) -> Iterator[Finding]:
        return self._compare(*self._roots, "", ())

    def _compare(self, old: Any, new: Any, at: str, above: tuple[Any, ...]) -> Iterator[Finding]:
        if (old, new) in above or len(above) > _DEEPEST:  # a schema may hold itself
            return
        was, now = meaning(old, self._roots[0]), meaning(new, self._roots[1])
        if at:
            yield from (found := list(self._types(was, now, at)))
            if any(finding.severity == "breaking" for finding in found):
                return
        if at and not self._is_output:
            yield from self._bounds(was, now, at)
            what = f"the description of {self._name(at)}"
            yield from changed_text(what, self._path + at, was.description, now.description)
        for step in was.parts | now.parts:
            is_named = step not in ("[*]", ".*")
            if is_named:
                yield from self._presence(was, now, step, at + step)
            if not is_named or (step in was.parts and step in now.parts):
                below = was.parts.get(step), now.parts.get(step)
                yield from self._compare(*below, at + step, (*above, (old, new)))

    def _name(self, at: str) -> str:
        part = "result field" if self._is_output else "parameter"
        return f'the {part} "{at[1:]}" of {self._owner}'

    def _presence(self, was: Meaning, now: Meaning, step: str, at: str) -> Iterator[Finding]:
        name, path = self._name(at), self._path + at
        if step not in now.parts:
            code = "field_removed" if self._is_output else "parameter_removed"
            yield breaking(code, f"{name} was removed", path=path)  # type: ignore[arg-type]
        elif step in now.required - was.required and not self._is_output:
            yield breaking("parameter_required", f"{name} is now required", path=path)
        elif step not in was.parts:
            code = "field_added" if self._is_output else "parameter_added"
            yield notice(code, f"{name} is new", path=path)  # type: ignore[arg-type]

    def _types(self, was: Meaning, now: Meaning, at: str) -> Iterator[Finding]:
        if was.types == now.types:
            return
        old, new = (
            "any"
            if each == _ANY
            else " or ".join(sorted(each - {"integer"} if "number" in each else each))
            for each in (was.types, now.types)
        )
        message, path = f"{self._name(at)} changed from {old} to {new}", self._path + at
        if self._is_output and not now.types <= was.types:
            yield breaking("type_changed", message, path=path)
        elif not self._is_output and not was.types <= now.types:
            yield breaking("parameter_retyped", message, path=path)
        else:
            yield notice("schema_changed", message, path=path)

    def _bounds(self, was: Meaning, now: Meaning, at: str) -> Iterator[Finding]:
        name, path = self._name(at), self._path + at
        if now.values is not None and (was.values is None or was.values - now.values):
            lost = was.values and f"no longer takes {', '.join(sorted(was.values - now.values))}"
            what = lost or f"now takes only {', '.join(sorted(now.values))}"
            yield breaking("enum_narrowed", f"{name} {what}", path=path)
        elif was.values != now.values:
            yield notice("schema_changed", f"{name} takes more values", path=path)
        for key, limit in now.limits.items():
            if _is_tighter(key, was.limits.get(key), limit):
                yield breaking("limit_tightened", f"{name} now has {key} {limit}", path=path)
        if was.default != now.default and None not in (was.default, now.default):
            message = f"the default of {name} changed from {was.default!r} to {now.default!r}"
            yield notice("schema_changed", message, path=path)


def _is_tighter(key: str, was: Any, now: Any) -> bool:
    if was is None:
        is_no_limit = key in ("minLength", "minItems") and now == 0
        # zod spells out the range of a safe integer, and a new format is only a hint.
        return not (is_no_limit or now in (2**53 - 1, 1 - 2**53) or key == "format")
    if key in _EXACT or not all(isinstance(each, int | float) for each in (was, now)):
        return bool(was != now)
    return bool(now > was if key in _FLOORS else now < was)
