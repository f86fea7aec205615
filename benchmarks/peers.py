"""The same tool calls and HTTP calls under dejarun, agenttape, cassetter and vcrpy.

Each runs in a process of its own, since all patch httpx, and writes its fastest format.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import httpx

from benchmarks.calls import orders
from benchmarks.measure import cpu_seconds, row, serve_until_input_ends, server_process
from tests.support.http import serve

CALLS = 1000
ROUNDS = 3
RESULTS = [orders(customer) for customer in range(CALLS)]
PEERS = {"tool": ["agenttape"], "HTTP": ["agenttape", "cassetter", "vcrpy"]}


# Each gives a tool decorator if it has one, a recording block and a replaying block.
def with_dejarun(folder):
    import dejarun

    path = folder / "run.jsonl"
    return dejarun.tool(effect="read"), lambda: dejarun.record(path), lambda: dejarun.replay(path)


def with_agenttape(folder):
    import agenttape

    def block(mode):
        return lambda: agenttape.use_cassette("run", mode=mode, cassette_dir=folder, format="json")

    return agenttape.tool, block("record"), block("none")


def with_cassetter(folder):
    import cassetter

    def block(mode):
        return lambda: cassetter.use_cassette(folder / "run.toml", record_mode=mode)

    return None, block("all"), block("none")


def with_vcrpy(folder):
    import vcr

    def block(mode):
        path = str(folder / "run.json")
        return lambda: vcr.use_cassette(path, record_mode=mode, serializer="json")

    return None, block("all"), block("none")


def one_round(library, kind, url, folder):
    tool, recording, replaying = globals()[f"with_{library}"](folder)

    def look_up(customer):
        return RESULTS[customer]

    def calls_under(block):
        with block(), httpx.Client(verify=False) as client:
            for customer in range(CALLS):
                found = call(customer) if call else client.get(f"{url}/{customer}").json()
                assert found == RESULTS[customer]

    call = tool(look_up) if kind == "tool" else None
    return [cpu_seconds(lambda block=block: calls_under(block)) for block in (recording, replaying)]


def compare(kind, url):
    def in_a_process(library):
        command = [sys.executable, "-m", "benchmarks.peers", library, kind, url]
        return json.loads(subprocess.check_output(command))

    libraries = ["dejarun", *PEERS[kind]]
    rounds = [{library: in_a_process(library) for library in libraries} for _ in range(ROUNDS)]
    for step, name in enumerate(["Record", "Replay"]):
        costs = {library: median(each[library][step] for each in rounds) for library in libraries}
        measured = ", ".join(f"{who} {cost / CALLS * 1e6:,.0f} µs" for who, cost in costs.items())
        row(f"{name} one {kind} call", measured, "fastest", min(costs, key=costs.get) == "dejarun")


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve_until_input_ends(serve(lambda request: RESULTS[int(request.path[1:])]))
    elif sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            print(json.dumps(one_round(*sys.argv[1:], Path(temporary))))
    else:
        with server_process("benchmarks.peers") as server:
            for kind in PEERS:
                compare(kind, server)
