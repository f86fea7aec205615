"""Gemini's Interactions API."""

from collections.abc import Iterator
from typing import Any

from dejarun.providers.format import (
    Draft,
    Endpoint,
    Format,
    HostedTool,
    Threads,
    has,
    store_off,
    typed_tools,
)
from dejarun.providers.formats.gemini import HARMLESS
from dejarun.providers.wire import Object, obj, objects, string, text_of, total

_INPUTS = ("user_input", "function_result")
_CONTENT = ("text", "image", "audio", "video", "document")


def _read(event: Object, draft: Draft) -> None:
    whole = obj(event.get("interaction")) or event
    draft.served(whole.get("model"))
    usage = obj(whole.get("usage"))
    draft.used(
        total(usage, "total_input_tokens", "total_tool_use_tokens"),
        total(usage, "total_output_tokens", "total_thought_tokens"),
        total(usage, "total_cached_tokens"),
    )
    if "event_type" not in event:
        draft.progress(event.get("id"), event.get("status"))
    if steps := _steps(whole):
        draft.texts, draft.calls = [], []
    slot, delta = event.get("index"), obj(event.get("delta"))
    for step in [*steps, obj(event.get("step")), delta]:
        kind = string(step.get("type"))
        if kind in ("model_output", "text"):
            draft.texts.append(text_of(step.get("content", step.get("text"))))
        elif kind.endswith("_call"):
            name = step.get("name") or kind.removesuffix("_call")
            call = draft.slots.get(str(slot)) if step is delta else None
            call = call or draft.call(step.get("id"), name, slot=slot)
            call.arguments, call.hosted = step.get("arguments"), kind != "function_call"
    if delta.get("type") == "arguments_delta":
        draft.extend_call(slot, delta.get("arguments"))


def _steps(interaction: Object) -> list[Object]:
    """The model's own steps, without the input that a stored interaction lists first.

    Older responses call them `outputs`.
    """
    steps = objects(interaction.get("steps") or interaction.get("outputs"))
    inputs = [at for at, step in enumerate(steps, 1) if step.get("type") in _INPUTS]
    return steps[max(inputs, default=0) :]


def _owns(event: Object) -> bool:
    if "event_type" in event or event.get("object") == "interaction":
        return True
    return "status" in event and not event.keys().isdisjoint(("steps", "outputs", "id"))


def _hosted(body: Object) -> Iterator[HostedTool]:
    yield from typed_tools(body.get("tools"), HARMLESS)
    yield from (HostedTool(key) for key in ("environment", "webhook_config") if body.get(key))


def _turns(body: Object) -> list[Any]:
    given = body.get("input")
    given = {"type": "text", "text": given} if isinstance(given, str) else given
    parts = objects(given) or [obj(given)]
    return [{"type": "user_input", "content": parts}] if parts[0].get("type") in _CONTENT else parts


def _answer(found: list[Object]) -> tuple[str, list[Any] | None]:
    wholes = (obj(event.get("interaction")) or event for event in reversed(found))
    last = next((whole for whole in wholes if "id" in whole), {})
    return string(last.get("id")), _steps(last) if last.get("steps") else None


def _previous(body: Object) -> str:
    return string(body.get("previous_interaction_id"))


FORMAT = Format(
    (Endpoint(("/interactions",), has("input")),),
    _owns,
    _read,
    _hosted,
    Threads(
        "input",
        _previous,
        lambda body: True,
        ("previous_interaction_id",),
        _turns,
        _answer,
        lambda body: bool(_previous(body)),
    ),
    store_off,
)
