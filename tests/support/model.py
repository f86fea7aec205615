"""A loopback model that speaks OpenAI's chat API."""

import json
import uuid

from tests.support.http import Response, serve


def says(text):
    return {"role": "assistant", "content": text}


def calls(*wanted):
    """calls(("search_orders", {"customer_id": "C-7"}), ...)"""
    tool_calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:12]}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for name, arguments in wanted
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def completion(message, model="test-model", fingerprint="fp_1"):
    finish = "tool_calls" if message.get("tool_calls") else "stop"
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "system_fingerprint": fingerprint,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
    }


def events(message, model="test-model", size=4):
    """The message as server-sent events, `size` characters to a delta."""
    whole = completion(message, model) | {"object": "chat.completion.chunk"}

    def event(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        chunk = whole | {"choices": [choice], "usage": whole["usage"] if finish else None}
        return f"data: {json.dumps(chunk)}\n\n"

    def pieces(text):
        return [text[start : start + size] for start in range(0, len(text), size)]

    yield event({"role": "assistant"})
    for piece in pieces(message.get("content") or ""):
        yield event({"content": piece})
    for index, call in enumerate(message.get("tool_calls") or []):
        opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        yield event({"tool_calls": [opening]})
        for piece in pieces(call["function"]["arguments"]):
            yield event({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield event({}, whole["choices"][0]["finish_reason"])
    yield "data: [DONE]\n\n"


def chat_model(reply):
    """A server whose `reply(request_body)` gives a message, or a Response to send as it is."""

    def handle(request):
        body = request.json
        message = reply(body)
        if isinstance(message, Response):
            return message
        if body.get("stream"):
            stream = events(message, body["model"])
            return Response(stream, headers={"content-type": "text/event-stream"})
        return completion(message, body["model"])

    return serve(handle)
