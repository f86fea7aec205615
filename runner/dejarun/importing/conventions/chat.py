"""The steps of a chat, as `containers.chat` names them."""

from collections.abc import Sequence

from dejarun.importing.conventions.view import View, parsed_object, under
from dejarun.importing.records import Event, Span


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found = under(span.attributes, "chat.") if span.source == "chat" else {}
    if result := found.get("result"):
        name, call_id = result.get("name", ""), result.get("tool_call_id")
        return [View("tool", output=result.get("content"), name=name, call_id=call_id)]
    if "request" not in found:
        return []
    return [View("model", parsed_object(found["request"]), found["answer"], is_verbatim=True)]
