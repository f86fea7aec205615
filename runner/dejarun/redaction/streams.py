"""Redaction of streams, whose deltas rarely hold a secret whole."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from dejarun.net import event_streams
from dejarun.net.event_streams import is_stream
from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor

Slot = tuple[Any, Any]  # a container, and the key of the delta in it

_DELTA_KEYS = frozenset({
    "content", "text", "delta", "arguments", "args", "partial_json", "thinking", "reasoning",
    "reasoning_content", "refusal", "response", "transcript", "completion", "chunk", "token",
    "data", "content_delta", "args_delta", "summary", "value", "$bytes",
})  # fmt: skip
_POSITION_KEYS = ("index", "output_index", "content_index", "summary_index")
_SIGNS_IN_A_TRACE = (b'"stream":"', b"data:", b"}\\n{", b"}\\r\\n{")


def redact_body(body: str, redactor: Redactor) -> str:
    """Redact server-sent events or JSON lines, reading their deltas as joined texts."""
    if not is_stream(body):
        return body
    events = event_streams.events(body)
    values = [_parse(event.data) for event in events]
    changed = sorted(_redact_events(values, redactor))
    return event_streams.with_data(
        body, ((events[n], _unparse(values[n], events[n])) for n in changed)
    )


def redact_chunks(chunks: list[Any], redactor: Redactor) -> list[Any]:
    """Redact a generator's chunks, which are text, events, or text that frames events."""
    texts = [_text_of(chunk) for chunk in chunks]
    if all(text is not None for text in texts) and is_stream(whole := "".join(map(str, texts))):
        # Redaction keeps every line end, so each chunk keeps its own number of lines.
        lines = re.split(r"(?<=\n)", redact_body(whole, redactor))
        if all(str(text).endswith("\n") for text in texts):
            remaining = iter(lines)
            texts = [
                "".join(next(remaining, "") for _ in range(str(text).count("\n"))) for text in texts
            ]
        elif "".join(lines) != whole:
            texts = ["".join(lines), *[""] * (len(texts) - 1)]
        chunks = [
            text if isinstance(chunk, str) else {"$bytes": text}
            for chunk, text in zip(chunks, texts, strict=True)
        ]
    chunks = deepcopy(chunks)
    _redact_events(chunks, redactor)
    return chunks


def joined(chunks: list[Any]) -> list[Any]:
    """The chunks with runs of deltas merged, since redaction moves their boundaries."""
    texts = [_text_of(chunk) for chunk in chunks]
    if chunks and all(text is not None for text in texts):
        whole = "".join(map(str, texts))
        if not is_stream(whole):
            return [whole]
        events = event_streams.events(whole)
        chunks = [_parse(event.data) for event in events]
        emptied = event_streams.with_data(whole, ((event, "") for event in events)).splitlines()
        frames = dict.fromkeys(line for line in emptied if line.rstrip() not in ("", "data:"))
        chunks.append({"framing": list(frames)})
    merged: list[Any] = []
    for chunk in chunks:
        holder = [deepcopy(chunk)]
        deltas = []
        for _, (container, key) in _deltas(holder, 0, ()):
            deltas.append(str(container[key]))
            container[key] = ""
        if deltas and not any(deltas):
            continue
        if deltas and merged and merged[-1]["event"] == holder[0]:
            merged[-1]["text"] = [a + b for a, b in zip(merged[-1]["text"], deltas, strict=True)]
        else:
            merged.append({"event": holder[0], "text": deltas})
    return merged


def as_far_as(whole: list[Any], start: list[Any]) -> list[Any]:
    """Cut the joined stream `whole` off where the joined stream `start` ends."""
    if whole and start and _is_framing(whole[-1]) and _is_framing(start[-1]):
        frames = whole[-1]["event"]["framing"][: len(start[-1]["event"]["framing"])]
        return [*as_far_as(whole[:-1], start[:-1]), {"event": {"framing": frames}, "text": []}]
    cut = whole[: len(start)]
    if not cut or len(cut) < len(start) or type(cut[-1]) is not type(start[-1]):
        return cut
    if isinstance(cut[-1], str):
        return [_text_as_far_as(cut[-1], start[-1])]
    texts = list(map(_text_as_far_as, cut[-1]["text"], start[-1]["text"]))
    return [*cut[:-1], cut[-1] | {"text": texts}]


def _is_framing(item: Any) -> bool:
    event = item["event"] if isinstance(item, dict) else None
    return isinstance(event, dict) and isinstance(event.get("framing"), list)


def _text_as_far_as(whole: str, start: str) -> str:
    # A secret that was cut short was not recognised, and so has no stand-in.
    for found in stand_ins.IN_TEXT.finditer(whole):
        before, rest = whole[: found.start()], start[found.start() :]
        if start.startswith(before) and " " not in rest and not stand_ins.IN_TEXT.match(rest):
            return start
    return whole[: len(start)]


def may_hold_stream(trace_text: bytes) -> bool:
    """Whether a trace's text may hold a stream, whose deltas can hide a secret from a search."""
    return any(sign in trace_text for sign in _SIGNS_IN_A_TRACE)


def _parse(data: str) -> Any:
    if data.startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            return json.loads(data)
    return data


def _unparse(value: Any, event: event_streams.Event) -> str:
    return str(value) if _parse(event.data) is event.data else json.dumps(value)


def _text_of(chunk: Any) -> str | None:
    text = chunk.get("$bytes") if isinstance(chunk, dict) else chunk
    return text if isinstance(text, str) else None


def _redact_events(events: list[Any], redactor: Redactor) -> set[int]:
    """Redact the events in place, and return the numbers of those that changed."""
    channels: dict[tuple[Any, ...], list[tuple[int, Slot]]] = defaultdict(list)
    for index, event in enumerate(events):
        if event != "[DONE]":
            for channel, slot in _deltas(events, index, ()):
                channels[channel].append((index, slot))
    changed = set()
    for slots in channels.values():
        texts = [container[key] for _, (container, key) in slots]
        # If each is a whole secret, they are separate items, and must not be joined.
        are_items = len(texts) > 1 and all(map(redactor.holds_secret, texts))
        pieces = list(map(redactor.text, texts)) if are_items else redactor.pieces(texts)
        for piece, (index, (container, key)) in zip(pieces, slots, strict=True):
            if piece != container[key]:
                container[key] = piece
                changed.add(index)
    return changed


def _deltas(
    container: Any, key: Any, channel: tuple[Any, ...]
) -> Iterator[tuple[tuple[Any, ...], Slot]]:
    """Each delta below container[key], with the name of the text that it continues."""
    value = container[key]
    if len(channel) > 60:
        return
    if isinstance(value, str):
        if not channel or key in _DELTA_KEYS or channel[-1] == "$tuple":
            yield channel, (container, key)
    elif isinstance(value, list):
        for index in range(len(value)):
            # In a pair such as ("token", "Hel"), each place is a text of its own.
            step = (index, "$tuple") if key == "$tuple" else ("*",)
            yield from _deltas(value, index, (*channel, *step))
    elif isinstance(value, dict):
        place = tuple(str(value.get(name)) for name in _POSITION_KEYS)
        for name in value:
            yield from _deltas(value, name, (*channel, place, name))
