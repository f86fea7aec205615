"""The agent behind tests/fixtures/trace-3.jsonl. Leave it as it is."""

import os

import httpx

import dejarun


class Table:
    def __init__(self, name):
        self.name = name

    @dejarun.tool(effect="read")
    def rows(self, count: int) -> str:
        return f"A row of {self.name}.\n" * count

    @dejarun.tool(effect="write")
    def close_row(self, key: str) -> str:
        return "closed"


orders, invoices = Table("orders"), Table("invoices")


@dejarun.agent(name="tables")
async def answer(key: str) -> str:
    body = {"model": "m", "messages": [{"role": "user", "content": key}]}
    url = os.environ.get("SAMPLE_URL", "http://127.0.0.1:9")
    httpx.post(f"{url}/v1/chat/completions", json=body, verify=False)
    return f"{len(orders.rows(1000))} {invoices.close_row(key)}"
