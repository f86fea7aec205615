"""An agent on the openai SDK that re-enacts the public tau-bench runs.

The model is a loopback server that gives each run's assistant messages, and the tools give
its tool results. Workers import this module, with the repository on their PYTHONPATH.
"""

import json
import os
import re
from functools import cache
from pathlib import Path

from openai import OpenAI

import dejarun

DATA = Path(__file__).resolve().parents[3] / "shared" / "data" / "trajectories"
ROLES = ("user", "tool", "assistant")

script = {}  # by role: what the run being recorded says next


def runs():
    files = sorted(DATA.glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@cache
def client():
    url = os.environ.get("TAU_MODEL_URL", "http://127.0.0.1:9")
    return OpenAI(base_url=f"{url}/v1", api_key="sk-tau-0123456789abcdefghij", max_retries=0)


def _from_script(role):
    if witness := os.environ.get("TAU_BODY_RAN"):
        Path(witness).touch()
    return script[role].pop(0)["content"] if script[role] else None


def _make_tool(name, kind):
    @dejarun.tool(effect="write" if kind == "write" else "read", name=name)
    def call(**arguments) -> str:
        return _from_script("tool")

    return call


TOOLS = {
    name: _make_tool(name, kind)
    for suite in json.loads((DATA / "tool_kinds.json").read_text()).values()
    for name, kind in suite.items()
}


@dejarun.tool(effect="read")
def hear_customer() -> str | None:
    return _from_script("user")


def call_tool(name, arguments):
    return TOOLS[name](**arguments)


@dejarun.agent(model="gpt-4o")
def converse(system: str, opening: str | None, turns: int) -> str | None:
    messages = [{"role": "system", "content": system}]
    messages += [{"role": "user", "content": opening}] if opening else []
    for _ in range(turns):
        reply = client().chat.completions.create(model="gpt-4o", messages=messages)
        message = reply.choices[0].message
        messages.append(message.model_dump(exclude_unset=True))
        for call in message.tool_calls or []:
            result = call_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls and (heard := hear_customer()):
            messages.append({"role": "user", "content": heard})
    return messages[-1]["content"]


def next_answer(request_body):
    """The reply function of a model that follows the script."""
    return script["assistant"].pop(0)


def follow(run):
    """Make this run the script. Gives the agent's arguments."""
    system, *rest = run["messages"]
    script.update({role: [m for m in rest if m["role"] == role] for role in ROLES})
    opening = script["user"].pop(0)["content"] if rest[0]["role"] == "user" else None
    return system["content"], opening, len(script["assistant"])


def record(run, path, model_url):
    """`model_url` is a `chat_model(next_answer)`."""
    client().base_url = f"{model_url}/v1"
    with dejarun.record(path):
        converse(*follow(run))
    assert not any(script.values()), "the run was not re-enacted whole"


def people_left(run, path):
    """The names and streets that stand under a field in the run, and still in its trace."""
    field = r'"(?:first_name|last_name|full_name|address1|address2|street)\\*": ?\\*"([^"\\]+)'
    values = set(re.findall(field, json.dumps(run["messages"])))
    text = path.read_text().replace("\\n", " ")
    return [value for value in values if re.search(rf"\b{re.escape(value)}\b", text)]
