"""Find prohibitions that no call could break, as with a misspelt name. They always pass."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from msgspec import Struct

from dejarun.common.diff import brief
from dejarun.common.results import Finding
from dejarun.common.text import composed
from dejarun.expect.matching import Leeway, is_wrapper, value_fit
from dejarun.expect.observation import ObservedCall, observe
from dejarun.providers.requests import SCHEMA_FIELDS, offered_tools
from dejarun.providers.wire import Object, first, obj, objects, string
from dejarun.trace.events import Trace

_OPEN_FIELDS = ("additionalProperties", "patternProperties")
_KINDS = {"object": "a mapping", "array": "a list"}
_SCALAR = "a single value"
_DEEPEST = 8  # references and unions that lead to one another


class KnownTool(Struct):
    """What is known of a tool's arguments."""

    names: Collection[str] | None = None  # its parameter names, if the code defines the tool
    schema: Object = {}  # as a model was shown it
    seen: list[Any] = []  # the arguments of its calls


Vocabulary = Mapping[str, KnownTool]


def vocabulary(defined: Mapping[str, Collection[str] | None], *traces: Trace) -> Vocabulary:
    """The defined tools, and those that the traces call or offer to a model."""
    found = defaultdict[str, KnownTool](KnownTool, {k: KnownTool(v) for k, v in defined.items()})
    for trace in traces:
        for name in trace.header.tools:
            found.setdefault(name, KnownTool())
        for call in observe(trace).calls:
            for name in filter(None, [call.tool, call.shown_as]):
                found[name].seen += [call.args, call.asked]
        for request in (c for c in trace.calls if c.kind == "http" and c.effect == "model"):
            for tool, _ in offered_tools(request.args.get("body")):
                if name := string(tool.get("name")):
                    schema = obj(first(tool, *SCHEMA_FIELDS))
                    found[name].schema = obj(schema.get("json")) or schema
    return dict(found)


def misspelt(pattern: Mapping[str, Any], known: Vocabulary) -> tuple[Finding, bool] | None:
    """A finding if no call could match the pattern, and whether that is surely a mistake."""
    tool = pattern.get("tool")
    if not tool:  # a limit on the calls of every tool that have these arguments
        each_tool = [misspelt({**pattern, "tool": name}, known) for name in filter(None, known)]
        return each_tool[0] if each_tool and all(each_tool) else None
    if " " in tool:  # HTTP, which has no list of names
        return None
    fitting = [known[name] for name in known if ObservedCall(name, None).is_to(tool)]
    if not fitting:
        # Without a near name, it may be a tool that only some runs are given.
        near = get_close_matches(tool, [name.rpartition("/")[2] for name in known], 1, 0.8)
        remedy = f'Did you mean "{near[0]}"?' if near else "Check its spelling."
        return _unknown(f'the agent has no tool "{tool}"', remedy), bool(near)
    faults = [_fault(tool, pattern.get("args") or {}, each) for each in fitting]
    pairs = zip(faults, fitting, strict=True)
    informed = [fault for fault, each in pairs if fault or each.names or each.schema or each.seen]
    return (_unknown(*informed[0]), True) if informed and informed[0] and all(informed) else None


def _fault(tool: str, wanted: Object, known: KnownTool) -> tuple[str, str] | None:
    seen = [each for each in known.seen if isinstance(each, dict)]
    if known.names is not None:
        # The model may name what the function takes as one mapping, or as **kwargs.
        names = {*known.names, *obj(known.schema.get("properties")), *(k for s in seen for k in s)}
        for name in wanted:
            if {name, composed(name)}.isdisjoint(names):
                remedy = f"It has: {', '.join(sorted(names))}." if names else "It has none."
                return f'{tool} has no recorded argument "{name}"', remedy
        seen.append(dict.fromkeys(known.names))
    return next(_faults(tool, wanted, [known.schema], seen, known.schema), None)


def _faults(
    place: str, wanted: Any, schemas: list[Object], seen: list[Any], root: Object
) -> Iterator[tuple[str, str]]:
    """Each part of `wanted` that neither the schemas allow nor a call has had, with a remedy."""
    schemas = [*_alternatives(schemas, root)]
    seen = [each for each in seen if each is not None]
    if wanted is None or any(value_fit(wanted, each, Leeway.ALL) for each in seen):
        return
    kinds = {_kind(each) for each in seen} | {kind for s in schemas for kind in _allowed(s)}
    kinds |= {_SCALAR for each in seen if isinstance(each, dict) and is_wrapper(each)}
    if kinds and _kind(wanted) not in kinds:
        yield f"{place} is never {_kind(wanted)}", f"Write it as {' or '.join(sorted(kinds))}."
    elif isinstance(wanted, list):
        items = [item for each in seen if isinstance(each, list) for item in each]
        for item in wanted:
            yield from _faults(place, item, [obj(s.get("items")) for s in schemas], items, root)
    elif isinstance(wanted, dict):
        mappings, declared = objects(seen), [obj(each.get("properties")) for each in schemas]
        keys = {composed(key) for each in (*mappings, *declared) for key in each}
        is_open = any(not s.get("properties") or any(map(s.get, _OPEN_FIELDS)) for s in schemas)
        for key, value in wanted.items():
            if composed(key) in keys:
                inner = [obj(each.get(key)) for each in declared], [m.get(key) for m in mappings]
                yield from _faults(f"{place}.{key}", value, *inner, root)
            elif near := _near(key, keys):
                yield f'{place} has no key "{key}"', f'Did you mean "{near}"?'
            elif schemas and not is_open:
                yield f'{place} has no key "{key}"', f"It has: {', '.join(sorted(keys))}."
    elif schemas and all(isinstance(each.get("enum"), list) for each in schemas):
        allowed = [value for each in schemas for value in each["enum"]]
        if not any(value_fit(wanted, value, Leeway.ALL) for value in allowed):
            yield f"{place} is never {brief(wanted)}", f"It is one of {brief(allowed, 300)}."


def _alternatives(schemas: Iterable[Object], root: Object, depth: int = 0) -> Iterator[Object]:
    """The schemas with references followed and unions taken apart, without those of null."""
    for schema in schemas:
        union = [each for key in ("anyOf", "oneOf", "allOf") for each in objects(schema.get(key))]
        if reference := string(schema.get("$ref")):
            definitions = obj(root.get("$defs") or root.get("definitions"))
            union = [obj(definitions.get(reference.rpartition("/")[2]))]
        if union and depth < _DEEPEST:
            yield from _alternatives(union, root, depth + 1)
        if (not union or "properties" in schema) and schema and schema.get("type") != "null":
            yield schema


def _allowed(schema: Object) -> set[str]:
    stated = schema.get("type") or ["object", "array", "string"]
    types = [string(each).lower() for each in (stated if isinstance(stated, list) else [stated])]
    return {_KINDS.get(each, _SCALAR) for each in types if each != "null"}


def _kind(value: Any) -> str:
    if isinstance(value, dict | list):
        return _KINDS["object" if isinstance(value, dict) else "array"]
    return _SCALAR


def _near(key: str, keys: Collection[str]) -> str | None:
    """The key that this one seems to be a typo of. Keys that differ only in digits are not."""
    bare = {_bare(each): each for each in keys if re.sub(r"\d", "", each) != re.sub(r"\d", "", key)}
    return next((bare[each] for each in get_close_matches(_bare(key), bare, 1, 0.8)), None)


def _bare(key: str) -> str:
    return re.sub(r"[-_ ]", "", key.casefold())


def _unknown(what: str, remedy: str) -> Finding:
    message = f"{what}, so an expectation can never be broken"
    return Finding("unknown_name", "notice", message, remedy=remedy)
