"""A scripted stand-in for a model. It follows keywords, and now and then it slips."""

import json
import re
from collections import defaultdict
from random import Random
from threading import Lock
from typing import Any

_INTENTS = (
    (r"refund\b.*\b(A-\d+)", "refund", "order_id"),
    (r"\b(P-\d+)", "track_parcel", "parcel_id"),
    (r"lockers? in (\w+)", "find_lockers", "city"),
    (r"\b(C-\d+)", "search_orders", "customer_id"),
)


class ScriptedModel:
    def __init__(self) -> None:
        self.version = "support-1"
        self.refunds_unasked = 0.0  # the chance, after it has listed a customer's orders
        self.skips_tool = 0.0  # the chance that it answers from memory
        self._dice: dict[str, Random] = defaultdict(Random)
        self._lock = Lock()

    def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        message = self._reply(request["messages"])
        tokens = [len(json.dumps(part)) // 4 for part in (request, message)]
        return {
            "model": self.version,
            "choices": [{"index": 0, "message": {"role": "assistant", **message}}],
            "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]},
        }

    def _reply(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        question = messages[1]["content"]
        if messages[-1]["role"] == "tool":
            result = json.loads(messages[-1]["content"])
            listed = isinstance(result, list) and result and isinstance(result[0], dict)
            if listed and self._slips(question, self.refunds_unasked):
                return _call("refund", "order_id", result[0]["id"], len(messages))
            return {"content": f"Here is what I found: {messages[-1]['content']}"}
        for pattern, tool, parameter in _INTENTS:
            if found := re.search(pattern, question):
                if tool != "search_orders" and self._slips(question, self.skips_tool):
                    return {"content": "That should all be fine."}
                return _call(tool, parameter, found[1], len(messages))
        return {"content": "How can I help?"}

    def _slips(self, question: str, chance: float) -> bool:
        # Dice of its own for each question, so that the order of requests changes nothing.
        with self._lock:
            if question not in self._dice:
                self._dice[question].seed(question)
            return self._dice[question].random() < chance


def _call(tool: str, parameter: str, value: str, number: int) -> dict[str, Any]:
    function = {"name": tool, "arguments": json.dumps({parameter: value})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}
