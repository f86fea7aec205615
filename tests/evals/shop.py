"""An agent on bare httpx. Each tool's body leaves a line in the file named by SHOP_LOG."""

import json
import os
import sys
import time

import httpx

import dejarun


def _ran(what):
    with open(os.environ["SHOP_LOG"], "a") as log:
        log.write(f"{what}\n")


@dejarun.tool(effect="read", version=os.environ.get("SHOP_VERSION"))
def search_orders(customer_id: str):
    _ran(f"search_orders {customer_id}")
    with open(os.environ["SHOP_LOG"]) as log:
        return {"order": "A-1", "state": "refunded" if "refund" in log.read() else "paid"}


@dejarun.tool(effect="write")
def refund(order_id: str):
    _ran(f"refund {order_id}")
    return {"refunded": order_id}


@dejarun.tool(effect="write", stub={"sent": True})
def notify(text: str):
    _ran("notify")
    return {"sent": "for real"}


def ship(order_id: str):
    """Not a tool: its POST is a write of its own."""
    return _client.post(f"{os.environ['SHOP_URL']}/ship", json={"order": order_id}).json()


FOOTERS = {"": ""}
TOOLS = {tool.__name__: tool for tool in (search_orders, refund, notify, ship)}
_client = httpx.Client(verify=False)  # loopback only; loading certificates is slow


def _use(call):
    try:
        return TOOLS[call["name"].removeprefix("shop_")](**json.loads(call["arguments"]))
    except Exception as error:  # as most frameworks do
        return f"error: {error}"


@dejarun.agent(name="support")
def answer(question: str) -> str:
    prompt = os.environ.get("SHOP_PROMPT", "Help.")
    prompt = prompt.replace("{random}", " ".join(map(str, os.urandom(4))))
    messages = [
        {"role": "system", "content": prompt},
        {"role": "user", "content": question[: int(os.environ.get("SHOP_CUT", 999))]},
    ]
    while True:
        if os.environ.get("SHOP_BREAK_AT") == str(len(messages)):
            raise LookupError("our own fault")
        request = {"model": os.environ.get("SHOP_MODEL", "m"), "messages": messages}
        response = _client.post(f"{os.environ['SHOP_URL']}/v1/chat/completions", json=request)
        message = response.raise_for_status().json()["choices"][0]["message"]
        if not message.get("tool_calls"):
            return _finish(message["content"])
        messages.append(message)
        for call in message["tool_calls"]:
            result = json.dumps(_use(call["function"]))
            result = os.environ.get("SHOP_RESULT", result)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def polite(question: str) -> str:
    """An entry point that hides whatever goes wrong."""

    @dejarun.agent(name="support")
    def guarded(question: str) -> str:
        try:
            return answer(question)
        except Exception:
            return "Sorry, a colleague will be in touch."

    return guarded(question)


def _finish(text):
    verb, _, rest = text.partition(" ")
    if verb == "FAIL":
        dejarun.fail(rest)
    elif verb == "RAISE":
        raise KeyError(rest)
    elif verb == "EXIT":
        sys.exit(3)
    elif verb == "CRASH":
        os._exit(9)
    elif verb == "HANG":
        time.sleep(600)
    return text + FOOTERS[os.environ.get("SHOP_FOOTER", "")]
