"""Whether stand-ins change a real model's first action.

    python -m benchmarks.real_stand_ins SERVE [PORT]

SERVE takes SIZE QUANTISATION PORT, and serves SmolLM2 on loopback under the name "support".
Each question is asked with a customer of the public runs, as recorded and as redacted.
"""

import json
import re
import sys

import httpx

from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor
from tests.evals.local_model import free_port, local_model
from tests.support import tau

CUSTOMERS = 5
TOOLS = {
    "find_bookings": ["first_name", "last_name"],
    "send_voucher": ["street", "zip"],
}
QUESTIONS = [
    "I am {first_name} {last_name}. What have I booked?",
    "Please send my voucher to {street}, {zip}.",
]


EXAMPLE = {"first_name": "Ann", "last_name": "Ray", "street": "5 Oak Street", "zip": "10001"}


def examples():
    """A very small model calls tools only once it has been shown how."""
    yield {"role": "system", "content": "You are a support agent. Use the tools to help."}
    for question, (name, fields) in zip(QUESTIONS, TOOLS.items(), strict=True):
        function = {"name": name, "arguments": json.dumps({f: EXAMPLE[f] for f in fields})}
        call = {"id": name, "type": "function", "function": function}
        yield {"role": "user", "content": question.format(**EXAMPLE)}
        yield {"role": "assistant", "content": None, "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": name, "content": "ok"}
        yield {"role": "assistant", "content": "Done."}


def customers():
    results = (m["content"] for run in tau.runs() for m in run["messages"] if m["role"] == "tool")
    users = (json.loads(each) for each in results if each.startswith('{"name": {'))
    by_street = {user["address"]["address1"]: user for user in users}
    return [
        user["name"] | {"street": street, "zip": user["address"]["zip"]}
        for street, user in by_street.items()
    ][:CUSTOMERS]


def first_action(url, question, customer):
    """The tool and its arguments, with the customer's values replaced by their fields' names."""
    tools = [
        {
            "name": name,
            "parameters": {"type": "object", "properties": {f: {"type": "string"} for f in fields}},
        }
        for name, fields in TOOLS.items()
    ]
    body = {
        "model": "support",
        "temperature": 0,
        "max_tokens": 60,
        "messages": [*examples(), {"role": "user", "content": question.format(**customer)}],
        "tools": [{"type": "function", "function": tool} for tool in tools],
    }
    reply = httpx.post(f"{url}/chat/completions", json=body, timeout=600, trust_env=False).json()
    calls = reply["choices"][0]["message"].get("tool_calls")
    if not calls:
        return "no tool", ""
    arguments = re.sub(r'(?<=[:,])\s+(?=")', "", calls[0]["function"]["arguments"])
    for field, value in customer.items():
        arguments = arguments.replace(value, f"<{field}>")
    return calls[0]["function"]["name"], arguments


def main(url):
    redactor, pairs = Redactor(), []
    for number, customer in enumerate(customers()):
        hidden = redactor.value(customer)
        assert all(map(stand_ins.IN_TEXT.fullmatch, hidden.values()))
        pairs.append(
            [first_action(url, QUESTIONS[number % 2], each) for each in (customer, hidden)]
        )
        print(*pairs[-1], flush=True)
    tool, whole = sum(a[0] == b[0] for a, b in pairs), sum(a == b for a, b in pairs)
    print(f"The same tool in {tool} of {len(pairs)} pairs, and the same arguments too in {whole}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with local_model(sys.argv[1], "Q4_0", int(sys.argv[2]) if sys.argv[2:] else free_port()) as url:
        main(url)
