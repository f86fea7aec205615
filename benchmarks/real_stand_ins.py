"""Whether stand-ins change a real model's first action.

    python -m benchmarks.real_stand_ins SERVE [PORT]

SERVE takes SIZE QUANTISATION PORT, and serves SmolLM2 on loopback under the name "support".
Each question is asked with a customer of the public runs, as recorded and as redacted. As a
control, it is also asked with the next customer, which shows how much any other name changes.
"""

import json
import re
import sys

import httpx

from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor
from tests.evals.local_model import free_port, local_model
from tests.support import tau

CUSTOMERS = 16
TOOLS = {
    "find_bookings": ["first_name", "last_name"],
    "send_voucher": ["street", "zip"],
}
QUESTIONS = [
    "I am {first_name} {last_name}. What have I booked?",
    "Please send my voucher to {street}, {zip}.",
]


def customers():
    results = (m["content"] for run in tau.runs() for m in run["messages"] if m["role"] == "tool")
    users = (json.loads(each) for each in results if each.startswith('{"name": {'))
    by_street = {user["address"]["address1"]: user for user in users}
    return [
        user["name"] | {"street": street, "zip": user["address"]["zip"]}
        for street, user in by_street.items()
    ][: CUSTOMERS + 2]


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
        "messages": [{"role": "user", "content": question.format(**customer)}],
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
    people, redactor = customers(), Redactor()
    real = [first_action(url, QUESTIONS[n % 2], each) for n, each in enumerate(people)]
    hidden = []
    for n, customer in enumerate(people[:CUSTOMERS]):
        customer = redactor.value(customer)
        assert all(map(stand_ins.IN_TEXT.fullmatch, customer.values()))
        hidden.append(first_action(url, QUESTIONS[n % 2], customer))
        print(real[n], hidden[n], flush=True)
    for label, others in (("stand-ins", hidden), ("another real customer", real[2:])):
        pairs = list(zip(real, others, strict=False))
        tool, whole = sum(a[0] == b[0] for a, b in pairs), sum(a == b for a, b in pairs)
        print(
            f"With {label}: the same tool in {tool} of {len(pairs)}, and arguments too in {whole}"
        )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with local_model(sys.argv[1], "Q4_0", int(sys.argv[2]) if sys.argv[2:] else free_port()) as url:
        main(url)
