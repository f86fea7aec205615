"""An agent that holds tau-bench's airline conversations, and fakes for its tools and customer."""

import json
import os
from functools import cache

import httpx

import dejarun
from tests.support import tau

MOST_TURNS = 30  # as in tau-bench
KINDS = json.loads((tau.DATA / "tool_kinds.json").read_text())["tau-airline"]
CLIENT = httpx.Client(verify=False)  # loopback only


@cache
def runs():
    return {(int(r["task_id"]), r["trial"]): r for r in tau.runs() if r["suite"] == "tau-airline"}


def exchanges(run):
    """Each call as (tool, arguments, result)."""
    asked = [c["function"] for m in run["messages"] for c in m.get("tool_calls") or []]
    results = [m["content"] for m in run["messages"] if m["role"] == "tool"]
    pairs = zip(asked, results, strict=True)
    return [(call["name"], json.loads(call["arguments"]), result) for call, result in pairs]


@dejarun.agent
def converse(task: int, trial: int, opening: str) -> str | None:
    """The system prompt names the run, so that a mock model can tell which it is in."""
    dejarun.tag(task=task)
    messages = [{"role": "system", "content": f"{task} {trial}"}]
    messages.append({"role": "user", "content": opening})
    for _ in range(MOST_TURNS):
        url = f"{os.environ['TAU_MODEL_URL']}/v1/chat/completions"
        reply = CLIENT.post(url, json={"model": "gpt-4o", "messages": messages})
        messages.append(message := reply.json()["choices"][0]["message"])
        for call in message.get("tool_calls") or []:
            function = call["function"]
            result = tau.call_tool(function["name"], json.loads(function["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if not message.get("tool_calls"):
            if (heard := tau.hear_customer()) is None or "###STOP###" in heard:
                break
            messages.append({"role": "user", "content": heard})
    return message["content"]


class Fakes:
    """The tools and the customer as they were in the task's next trial."""

    def __init__(self, task, trial):
        sibling = runs()[task, (trial + 1) % 4]
        self.said = [m["content"] for m in sibling["messages"] if m["role"] == "user"][1:]
        self.exchanges = exchanges(sibling)

    def hear_customer(self):
        return self.said.pop(0) if self.said else None

    def __getattr__(self, tool):
        def answer(**arguments):
            fitting = (each for each in self.exchanges if each[:2] == (tool, arguments))
            self.exchanges.remove(found := next(fitting))
            return found[2]

        return answer
