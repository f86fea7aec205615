"""How one run differs from another, in words."""

from collections.abc import Iterator
from difflib import unified_diff
from typing import Any

from msgspec import Struct

from dejarun.common.diff import Change, brief, changes
from dejarun.common.paths import format_path
from dejarun.common.text import shorten
from dejarun.providers import without_prompt
from dejarun.providers.wire import obj
from dejarun.trace.events import Call, Trace
from dejarun.trace.timeline import CONVERSATION, Pair, Step, align

_WIDTH = 200
# A provider makes these up anew for every answer.
_ISSUED = ("id", "call_id", "tool_call_id", "tool_use_id", "signature", "encrypted_content")
_MODEL_PARTS = {
    ("args", "system"): "the system prompt",
    ("args", "user"): "the user's message",
    ("args", "model"): "the model asked for",
    ("args", "descriptions"): "the tool descriptions",
    ("args", "tools"): "the tools offered to the model",
    ("args", "settings"): "the model's settings",
    ("result", "calls"): "the calls that the model asks for",
}


class Difference(Struct, frozen=True):
    """One way in which two runs differ."""

    what: str  # a heading, shared by every run that changed in this way
    lines: tuple[str, ...]
    acts: bool = False  # whether the agent's actions changed, and not only text


def differences(old: Trace, new: Trace) -> list[Difference]:
    pairs = align(old, new)
    found = [each for pair in pairs for each in of_pair(pair)]
    return list(dict.fromkeys([*found, *beside_the_steps(old, new, pairs)]))


def of_pair(pair: Pair) -> Iterator[Difference]:
    step = pair.right or pair.left
    if step is None or pair.state == "same":
        return
    acts = step.kind != "model"
    if pair.state != "changed":
        verb, sign = ("new", "+") if pair.state == "added" else ("no longer made", "-")
        notes = " (its stub)" if "stub" in step.notes else ""
        said = " -> ".join(shorten(text, _WIDTH) for text in (step.sent, step.got) if text)
        yield Difference(f"{verb}: {_name(step)}", (f"{sign} {said}{notes}",), acts)
        return
    grouped: dict[str, list[str]] = {}
    for change in pair.changes:
        grouped.setdefault(_part(step, change), []).extend(_lines(change))
    for what, lines in grouped.items():
        yield Difference(what, tuple(lines), acts and step.kind != "outcome")


def beside_the_steps(old: Trace, new: Trace, pairs: list[Pair]) -> Iterator[Difference]:
    """Yield the differences that a timeline leaves out."""
    before, after = _schemas(old), _schemas(new)
    for name in before:
        if after.get(name, before[name]) != before[name]:
            yield Difference(f"the schema of {name}", ())
    one, other = (
        {"prompt": each.prompt_hash, "model": each.model, "model_version": each.model_version}
        for each in (old.header, new.header)
    )
    told = {change.path[1:2] for pair in pairs for change in pair.changes}
    if ("system",) in told:
        del one["prompt"], other["prompt"]
    if lines := [line for change in changes(one, other) for line in _lines(change, skip=0)]:
        yield Difference("what the agent declares", tuple(lines))
    yield from _in_conversation(old, new, pairs)


def _in_conversation(old: Trace, new: Trace, pairs: list[Pair]) -> Iterator[Difference]:
    """Yield the differences in what the model was sent.

    A step shows only the user's last message, not what the agent made of a tool's result.

    This stops at the first changed input, answer or result, which every later request repeats.
    """
    before, after = ({call.n: call for call in trace.calls} for trace in (old, new))
    for pair in pairs:
        parts = {change.path[:2] for change in pair.changes}
        if not (pair.left and pair.right) or ("args", "user") in parts:
            return
        one, other = before.get(pair.left.n or 0), after.get(pair.right.n or 0)
        if one and other and one.effect == "model" and one.kind == other.kind == "http":
            found = changes(conversation(one), conversation(other))
            if lines := [line for change in found for line in _lines(change, skip=0)]:
                yield Difference("the messages sent to the model", tuple(lines))
                return
            parts = {part for part in parts if part[0] == "result"}
        if parts:
            return


def conversation(call: Call) -> dict[str, Any]:
    """The messages of a model request, without its prompt and the provider's ids."""
    body = obj(without_prompt(call.args.get("body")))
    return {key: _without_issued(body[key]) for key in CONVERSATION if key in body}


def _without_issued(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_issued(item) for key, item in value.items() if key not in _ISSUED}
    return [_without_issued(item) for item in value] if isinstance(value, list) else value


def _schemas(trace: Trace) -> dict[str, str | None]:
    tools = (call for call in trace.calls if call.kind == "tool")
    return {call.name: trace.schema_of(call) for call in tools}


def _name(step: Step) -> str:
    return "a model turn" if step.kind == "model" else step.title


def _part(step: Step, change: Change) -> str:
    if step.kind in ("input", "outcome"):
        return f"the {step.kind}"
    sent = change.path[0] == "args"
    if step.kind == "model":
        other = "the model's request" if sent else "the model's answer"
        return _MODEL_PARTS.get(change.path[:2], other)  # type: ignore[arg-type]
    return f"the {'arguments' if sent else 'result'} of {step.title}"


def _lines(change: Change, skip: int = 1) -> list[str]:
    place = format_path(change.path[skip:]).removeprefix("$").removeprefix(".")
    before, after = change.before, change.after
    if isinstance(before, str) and isinstance(after, str):
        heading = [] if place in ("", "system", "user", "text") else [f"{place}:"]
        if "\n" in before + after or not heading or max(len(before), len(after)) > 40:
            return [*heading, *_text_lines(before, after)]
    return [f"{place + ': ' if place else ''}{brief(before, _WIDTH)} -> {brief(after, _WIDTH)}"]


def _text_lines(before: str, after: str) -> list[str]:
    """The lines that differ between two texts.

    A long paragraph is compared by sentence, so that the edit in it can be seen.
    """

    def pieces(text: str) -> list[str]:
        return [
            piece
            for line in text.split("\n")
            for piece in (line.replace(". ", ".\n").split("\n") if len(line) > _WIDTH else [line])
        ]

    found = list(unified_diff(pieces(before), pieces(after), n=0, lineterm=""))[2:]
    lines = [f"{line[0]} {line[1:]}" for line in found if not line.startswith("@@")]
    return lines or ["only line breaks differ"]
