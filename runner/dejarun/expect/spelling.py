"""A prohibition with a misspelt name can never be broken, so it would pass for ever."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from dejarun.expect.observation import ObservedCall
from dejarun.providers import split_request
from dejarun.results import Finding
from dejarun.text import composed
from dejarun.trace.events import Trace

# By tool, the names that its recorded arguments can have. None where they are not known.
Vocabulary = Mapping[str, Collection[str] | None]


def vocabulary(defined: Vocabulary, *traces: Trace) -> Vocabulary:
    """The defined tools, and those that the traces call or offer to a model."""
    found: dict[str, Collection[str] | None] = {}
    for trace in traces:
        found |= dict.fromkeys(trace.header.tools)
        for call in trace.calls:
            if call.kind in ("tool", "mcp"):
                found[call.name] = None
            elif call.kind == "http" and call.effect == "model":
                found |= dict.fromkeys(_names(split_request("", call.args.get("body")).tools))
    return found | dict(defined)


def misspelt(pattern: Mapping[str, Any], known: Vocabulary) -> tuple[Finding, bool] | None:
    """What the pattern names that no call can have, and whether that is surely a mistake."""
    tool = pattern.get("tool")
    if not tool or " " in tool:  # HTTP, which has no list of names
        return None
    fitting = [known[name] for name in known if ObservedCall(name, None).is_to(tool)]
    if not fitting:
        # Without a near name, it may be a tool that only some runs are given.
        near = get_close_matches(tool, [name.rpartition("/")[2] for name in known], 1, 0.8)
        remedy = f'Did you mean "{near[0]}"?' if near else "Check its spelling."
        return _unknown(f'the agent has no tool "{tool}"', remedy), bool(near)
    for name in pattern.get("args") or ():
        forms = {name, composed(name)}
        if all(names is not None and forms.isdisjoint(names) for names in fitting):
            listed = ", ".join(sorted({each for names in fitting for each in names or ()}))
            remedy = f"It has: {listed}." if listed else "It has none."
            return _unknown(f'{tool} has no recorded argument "{name}"', remedy), True
    return None


def _unknown(what: str, remedy: str) -> Finding:
    message = f"{what}, so an expectation can never be broken"
    return Finding("unknown_name", "notice", message, remedy=remedy)


def _names(tools: Any) -> Iterator[str]:
    """Each provider wraps a tool's declaration in its own way."""
    if isinstance(tools, dict) and isinstance(tools.get("name"), str):
        yield tools["name"]
    elif isinstance(tools, dict | list):
        for inner in tools.values() if isinstance(tools, dict) else tools:
            yield from _names(inner)
