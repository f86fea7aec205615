"""A support agent: a tool loop over any OpenAI-compatible chat API."""

import dataclasses
import inspect
import json
import os
from collections.abc import Callable
from typing import Any

import httpx

import dejarun
from dejarun.demo import tools

PROMPT = (
    "You are a shop's support agent. Use a tool to answer. "
    "Refund an order only when the customer asks for that."
)
MODEL = os.environ.get("EXAMPLE_MODEL") or "support"
MAX_TURNS = 4
TOOLS: dict[str, Callable[..., Any]] = {
    "search_orders": tools.search_orders,
    "track_parcel": tools.track_parcel,
    "find_lockers": tools.find_lockers,
    "refund": tools.refund,
}


@dejarun.agent(name="support", prompt=PROMPT, model=MODEL)
def answer(question: str) -> str:
    request = first_request(question)
    messages = request["messages"]
    for _ in range(MAX_TURNS):
        reply = _ask_model(request)
        if not reply.get("tool_calls"):
            return reply.get("content") or ""
        messages.append(reply)
        for call in reply["tool_calls"]:
            name = call["function"]["name"]
            if name == "refund" and "refund" not in question.lower():
                dejarun.fail("refunded an order that the customer did not ask to refund")
            result = _call_tool(name, call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    dejarun.fail(f"gave no answer in {MAX_TURNS} turns")
    return "Sorry, I could not help with that."


def first_request(question: str) -> dict[str, Any]:
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
    return {"model": MODEL, "messages": messages, "tools": _schemas(), "max_tokens": 120}


def _ask_model(request: dict[str, Any]) -> dict[str, Any]:
    url = os.environ.get("EXAMPLE_MODEL_URL") or f"{tools.base_url()}/v1"
    key = os.environ.get("EXAMPLE_MODEL_KEY")
    response = tools.client().post(
        f"{url}/chat/completions",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        json=request,
    )
    return dict(response.raise_for_status().json()["choices"][0]["message"])


def _call_tool(name: str, arguments: str) -> str:
    try:
        result = TOOLS[name](**json.loads(arguments))
    except httpx.HTTPStatusError as error:
        result = {"error": f"HTTP {error.response.status_code}"}
    except (KeyError, TypeError, ValueError) as error:
        dejarun.fail(f"{name} could not be used ({type(error).__name__})")
        result = {"error": "the tool could not be used"}
    return json.dumps(result, default=dataclasses.asdict)


def _schemas() -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": tool.__doc__,
                "parameters": {
                    "type": "object",
                    "properties": {parameter: {"type": "string"} for parameter in parameters},
                    "required": list(parameters),
                },
            },
        }
        for name, tool in TOOLS.items()
        for parameters in [inspect.signature(tool).parameters]
    ]
