"""One scripted model behind three APIs: OpenAI chat, OpenAI Responses and Anthropic Messages."""

import json
import uuid

from tests.support import model as chat
from tests.support.http import Response

ANSWER = "Order A-1 has been refunded."
# Each turn asks for those of its calls whose tool the agent offers.
SCRIPT = [
    [
        ("search_orders", {"customer_id": "C-7"}),
        ("search_orders", {"customer_id": "C-8"}),
        ("my_orders", {"state": "paid"}),
        ("my_orders", {"state": "lost"}),
        ("get_customer", {"customer_id": "C-7"}),
    ],
    [
        ("refund", {"order_id": "A-1"}),
        ("refund_order", {"order_id": "A-1"}),
        ("set_plan", {"customer_id": "C-7", "plan": "pro"}),
    ],
]


def respond(request, script=SCRIPT):
    body = request.json
    offered = {tool.get("function", tool)["name"] for tool in body.get("tools", ())}
    turns = [[call for call in turn if call[0] in offered] for turn in script]
    turn = _turns_taken(body, turns)
    wanted = turns[turn] if turn < len(turns) else []
    if request.path.endswith("/responses"):
        whole, events = _responses(body, wanted, turn)
    elif request.path.endswith("/messages"):
        whole, events = _messages(body, wanted)
    else:
        message = chat.calls(*wanted) if wanted else chat.says(ANSWER)
        whole, events = chat.completion(message, body["model"]), chat.events(message, body["model"])
    if body.get("stream"):
        return Response(events, headers={"content-type": "text/event-stream"})
    return whole


def _turns_taken(body, turns):
    if body.get("previous_response_id"):
        return int(body["previous_response_id"].removeprefix("resp_")) + 1
    if "messages" in body:
        return sum(message["role"] == "assistant" for message in body["messages"])
    answered = sum(item.get("type") == "function_call_output" for item in body["input"])
    return next(n for n in range(len(turns) + 1) if sum(map(len, turns[:n])) >= answered)


def _sse(events):
    return (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


def _responses(body, wanted, turn):
    output = [
        {
            "type": "function_call",
            "id": f"fc_{uuid.uuid4().hex}",
            "call_id": f"call_{uuid.uuid4().hex}",
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for name, arguments in wanted
    ]
    text = [{"type": "output_text", "text": ANSWER, "annotations": []}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    whole = {
        "id": f"resp_{turn}",
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "model": body["model"],
        "output": output or [message | {"content": text}],
        "usage": {
            "input_tokens": 10,
            "output_tokens": 5,
            "total_tokens": 15,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
    delta = {"type": "response.output_text.delta", "item_id": "msg_1", "output_index": 0}
    events = [
        {"type": "response.created", "response": whole | {"output": [], "status": "in_progress"}},
        *(delta | {"content_index": 0, "delta": piece} for piece in _pieces(ANSWER) if not output),
        {"type": "response.completed", "response": whole},
    ]
    return whole, _sse(event | {"sequence_number": n} for n, event in enumerate(events))


def _messages(body, wanted):
    blocks = [
        {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": arguments}
        for name, arguments in wanted
    ] or [{"type": "text", "text": ANSWER}]
    stop = {"stop_reason": "tool_use" if wanted else "end_turn"}
    usage = {"input_tokens": 10, "output_tokens": 5}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    events = [{"type": "message_start", "message": message | {"content": [], "usage": usage}}]
    for index, block in enumerate(blocks):
        if wanted:
            empty, pieces = {"input": {}}, _pieces(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        else:
            empty = {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(ANSWER)]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return message | stop | {"content": blocks, "usage": usage}, _sse(events)


def conversation(script):
    """A model that does what `script` lists for the last thing that the user said.

    A step is one call or a list of them, and is passed over if its tool is not offered. In the end
    the model says how many messages of the user's it has seen, and the last tool's result.
    """

    def handle(request):
        body = request.json
        history = list(_history(body))
        said = [at for at, (kind, _) in enumerate(history) if kind == "user"]
        asked = [at for at in said if history[at][1] in script] or said
        results = [text for kind, text in history[asked[-1] :] if kind == "tool"]
        offered = json.dumps(body.get("tools", ()))
        done = [name for kind, name in history[asked[-1] :] if kind == "call"]
        wanted = []
        for step in script.get(history[asked[-1]][1], ()):
            calls = [
                c for c in (step if isinstance(step, list) else [step]) if f'"{c[0]}"' in offered
            ]
            if calls and calls[0][0] in done:
                done.remove(calls[0][0])
            elif calls and not wanted:
                wanted = calls
        text = f"Heard {len(said)}. {results[-1] if results else ''}".strip()
        if "contents" in body:
            parts = [{"functionCall": {"name": name, "args": args}} for name, args in wanted]
            content = {"role": "model", "parts": parts or [{"text": text}]}
            usage = {"promptTokenCount": 10, "candidatesTokenCount": 5}
            return {
                "candidates": [{"content": content, "finishReason": "STOP"}],
                "usageMetadata": usage,
            }
        if "input" in body:
            whole, _ = _responses(body, wanted, 0)
            if not wanted:
                whole["output"][0]["content"][0]["text"] = text
            return whole
        return chat.completion(chat.calls(*wanted) if wanted else chat.says(text), body["model"])

    return handle


def _history(body):
    """("user", text), ("call", name) and ("tool", result), in any of the three formats."""
    for message in body.get("messages") or body.get("input") or body["contents"]:
        for part in message.get("parts", ()):
            if "functionCall" in part:
                yield "call", part["functionCall"]["name"]
            elif "functionResponse" in part:
                yield "tool", json.dumps(part["functionResponse"]["response"])
            elif message["role"] == "user":
                yield "user", part["text"]
        yield from (("call", call["function"]["name"]) for call in message.get("tool_calls") or ())
        if message.get("type") == "function_call":
            yield "call", message["name"]
        elif message.get("role") == "tool" or message.get("type") == "function_call_output":
            yield "tool", message.get("output") or message.get("content")
        elif message.get("role") == "user" and "content" in message:
            yield "user", message["content"]
