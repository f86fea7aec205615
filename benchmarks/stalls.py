"""The longest stretch of CPU time for which an agent holds its event loop, recorded or not."""

import asyncio
import json
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

import dejarun
from benchmarks.measure import ratio_row, serve_until_input_ends, server_process
from dejarun.trace import backlog
from tests.support.model import chat_model, says

ROUNDS, EVENTS = 7, 20_000


def source(size):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="replace") for file in files)[:size]


def customers(size):
    note = "asked about an invoice, call back on Friday"
    rows = [{"id": n, "email": f"c{n}@shop.com", "note": note} for n in range(size // 80)]
    return json.dumps(rows)[:size]


async def longest_stall(work):
    longest = 0.0

    async def watch():
        nonlocal longest
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.thread_time() - before)

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0.005)
    with suppress(asyncio.CancelledError):
        await asyncio.create_task(work)
    await asyncio.sleep(0.005)
    watcher.cancel()
    backlog.settle()
    return longest


async def measure(url):
    async def ask(text, stream):
        body = {"model": "m", "stream": stream, "messages": [{"role": "user", "content": text}]}
        await client.post(f"{url}/v1/chat/completions", json=body)

    async def give_up(text, stream):
        await ask(text, stream)
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    works = {
        "a run that is cancelled after 1 MB of source": (give_up, source(10**6), False),
        "a request with 1 MB of Python source": (ask, source(10**6), False),
        "1 MB of CRM rows with addresses": (ask, customers(10**6), False),
        "100 KB of source": (ask, source(10**5), False),
        f"a stream of {EVENTS:,} events": (ask, "Go on.", True),
    }
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        for name, (work, *given) in works.items():
            pairs = [
                [await longest_stall(agent(*given)) for agent in (dejarun.agent(work), work)]
                for _ in range(ROUNDS)
            ]
            ours, bare = sorted(pairs, key=lambda pair: pair[0] / pair[1])[ROUNDS // 2]
            ratio_row(f"Longest stall of the event loop: {name}", ours, bare, "ms", 10)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve_until_input_ends(chat_model(lambda b: says("word" * (EVENTS if b["stream"] else 1))))
    else:
        with server_process("benchmarks.stalls") as url, tempfile.TemporaryDirectory() as root:
            dejarun.configure(traces=root)
            asyncio.run(measure(url))
