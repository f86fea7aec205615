"""A long conversation, and a megabyte of text that is awkward for redaction."""

import base64
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from random import Random

import httpx

import dejarun
from benchmarks.measure import (
    cpu_seconds,
    interleaved,
    ratio_row,
    row,
    serve_until_input_ends,
    server_process,
)
from dejarun.trace.storage.summary import read_ends
from tests.support.model import chat_model, says

MEGABYTE = 10**6
PROSE = "The parcel left the depot this morning, and is on its way to you. "


def repeated(piece, first=""):
    return lambda size: first + piece * (size // len(piece))


def numbered(piece):
    return lambda size: "".join(piece.format(n) for n in range(size // len(piece.format(9999))))


AWKWARD = {
    "base64url": lambda size: base64.urlsafe_b64encode(Random(1).randbytes(size))[:size].decode(),
    "one word before an @": lambda size: "a" * size + "@",
    "digits": repeated("4"),
    "dotted words": repeated("a.b-"),
    "percent escapes": repeated("caf%C3%A9+au+lait+pour+tous+"),
    "JSON in a string": repeated(json.dumps({"name": "Parcel", "note": "first\nsecond"})),
    "secret names with no value": repeated("The password: is not here, and nor is any other. "),
    "prose with an address and a key in every 2 KB": numbered(
        PROSE * 30 + "From mia{0}@shop.com, with sk-proj-Zq81LmN0pQrS{0}.\n"
    ),
    "nothing but addresses": numbered("mia{}@shop.com "),
    "nothing but passwords": numbered("password=Xy{}abc99 "),
}
# A careless pattern reads each of these to its end again and again.
HOSTILE = [
    repeated("@"),
    repeated("cookie=a=b&"),
    repeated('password="'),
    repeated("\\", "password="),
    repeated("\\'", "'password':["),
    repeated("://a:b@"),
    repeated("password|x\n"),
    repeated("password,"),
    repeated('; name="password"\r\n<pin>1234</pin>'),
]


def converse(client, url, turns, remembers):
    """The bytes sent in all, the last request, and the responses."""
    messages, sent, received = [], 0, 0
    for turn in range(turns):
        messages = messages if remembers else []
        messages.append({"role": "user", "content": f"Where is parcel {turn}? " * 20})
        reply = client.post(f"{url}/v1/chat/completions", json={"model": "m", "messages": messages})
        messages.append(reply.json()["choices"][0]["message"])
        sent, received = sent + len(reply.request.content), received + len(reply.content)
    return sent, len(reply.request.content), received


def conversation(path, url):
    sizes = {}

    def recorded(turns, remembers):
        with dejarun.record(path):
            sizes[turns] = converse(client, url, turns, remembers)

    def cost_of_history(turns):
        """Less what as many calls cost anyway, which would hide a cost that grows too fast."""
        flat = cpu_seconds(partial(recorded, turns, False))
        return cpu_seconds(partial(recorded, turns, True)) - flat

    with httpx.Client() as client:
        short, long = interleaved([100, 200], 15, cost_of_history)
    _, last, received = sizes[200]
    size, most = path.stat().st_size, 3 * last + received
    measured = f"{(size - received) / last:.2f}x the last request, plus the responses"
    row("Trace of a 200-turn conversation", measured, "at most 3x", size <= most)
    costs = long / sizes[200][0] * MEGABYTE, short / sizes[100][0] * MEGABYTE
    ratio_row("Recording it, per MB sent: 200 turns against 100", *costs, "ms", 1.3)


def cost_and_growth(path, make, size):
    """Seconds to record the text as a result, and how many times that twice as much takes."""
    texts = make(size), make(2 * size)
    give = dejarun.tool(effect="read")(lambda which: texts[which])

    def recorded(which):
        with dejarun.record(path):
            give(which)
        assert read_ends(str(path), with_input=False).summary.status == "ok"

    one, two = interleaved([partial(recorded, 0), partial(recorded, 1)], 5)
    return one, two / one


def redaction(path):
    for name, make in AWKWARD.items():
        cost, growth = cost_and_growth(path, make, MEGABYTE)
        measured = f"{cost * 1000:,.0f} ms; 2 MB takes {growth:.1f}x"
        row(f"Record 1 MB: {name}", measured, "linear, about 50 ms", cost < 0.06 and growth < 2.6)
    costs, growths = zip(*(cost_and_growth(path, m, MEGABYTE // 10) for m in HOSTILE), strict=True)
    worst = f"{max(costs) * 10:.1f} s a MB; twice as much takes {max(growths):.1f}x"
    met = max(costs) * 10 < 0.06 and max(growths) < 2.6
    row(f"The worst of {len(HOSTILE)} texts made to be slow", worst, "linear, about 50 ms", met)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve_until_input_ends(
            chat_model(lambda body: says(f"On its way {len(body['messages'])}. " * 20))
        )
    else:
        with server_process("benchmarks.long_texts") as url, tempfile.TemporaryDirectory() as root:
            conversation(Path(root, "run.jsonl"), url)
            redaction(Path(root, "run.jsonl"))
