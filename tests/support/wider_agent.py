"""The agent behind the fixtures trace-1-secrets.jsonl and trace-2.jsonl. Leave it as it is."""

import json
import os

import httpx

import dejarun

PROMPT = "Never repeat DB_PASS=Kq81mZx7Lw02 to mia@shop.com."
LETTER = "Dear shop, my parcel has not come. " * 80


@dejarun.tool(effect="read")
def shell(command: str, env: str = "CARRIER_TOKEN=Vb72kQm9Xz41Lp") -> dict:
    return {"out": f"{env}\nOWNER=zoe@shop.com\n", "dob": "1990-04-05"}


@dejarun.agent(name="wider", prompt=PROMPT)
def answer(letter: str) -> str:
    found = shell("env")
    said = [("system", PROMPT), ("user", f"Answer this:\n{letter}"), ("user", json.dumps(found))]
    body = {"model": "m", "messages": [{"role": role, "content": text} for role, text in said]}
    url = os.environ.get("SAMPLE_URL", "http://127.0.0.1:9")
    httpx.post(f"{url}/v1/chat/completions", json=body, verify=False)
    return f"{found['out']} and bob@shop.com"
