"""2,000 direct trials, 50 at a time, against a model that takes 200 ms. The time is wall time."""

import asyncio
import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import ratio_row, server_process, wall_seconds
from dejarun.jobs import Runner
from tests.support.cli import Project
from tests.support.model import calls, completion

CASES, REPEAT, AT_ONCE, SECONDS = 50, 40, 50, 0.2
ANSWER = calls(("track", {"parcel": "P-1"}))


async def serve():
    """On one thread, so that the model takes little of the machine."""
    numbers = itertools.count()

    async def answer(reader, writer):
        while line := await reader.readline():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
            elif line == b"\r\n":
                await reader.readexactly(length)
                await asyncio.sleep(SECONDS)
                body = json.dumps(completion(ANSWER) | {"id": f"r{next(numbers)}"}).encode()
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await asyncio.to_thread(sys.stdin.read)


def main(root, url):
    tool = {"type": "function", "function": {"name": "track", "parameters": {"type": "object"}}}
    system = {"role": "system", "content": "You answer questions about parcels. " * 30}
    questions = ({"role": "user", "content": f"Where is P-{n}?"} for n in range(CASES))
    runs = ({"model": "m", "tools": [tool], "messages": [system, q, ANSWER]} for q in questions)
    suite = {"kind": "eval", "provider": {"url": url}, "concurrency": AT_ONCE, "repeat": REPEAT}
    suite["cases"] = [{"trace": "../traces/*.jsonl", "expect": [{"calls": "track"}]}]
    project = Project(root, {"export.jsonl": "\n".join(map(json.dumps, runs))})
    assert project.run("import", "export.jsonl").status == 0
    project.write("suites/direct.yaml", suite)

    def run():
        assert runner.run("direct").summary.trials.passed == CASES * REPEAT

    with Runner(project.load()) as runner:
        seconds = wall_seconds(run)
    ideal = CASES * REPEAT / AT_ONCE * SECONDS
    ratio_row("2,000 direct trials, 50 at a time, against the ideal", seconds, ideal, "s", 1.2)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        asyncio.run(serve())
    else:
        model = server_process("benchmarks.direct_trials")
        with tempfile.TemporaryDirectory() as folder, model as address:
            main(Path(folder), address)
