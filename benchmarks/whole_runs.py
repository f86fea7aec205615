"""Public airline runs on the openai SDK: recorded, dropped by sampling, and not recorded."""

import os
import sys
import tempfile
from functools import partial

import dejarun
from benchmarks.measure import cpu_seconds, ratio_row, serve_until_input_ends, server_process
from tests.support import tau
from tests.support.model import chat_model

RUNS = [run for run in tau.runs() if "ticket" not in run][::4]


def answers():
    """The model's messages, by what came before them."""
    return {
        key(run["messages"][:at]): message
        for run in RUNS
        for at, message in enumerate(run["messages"])
        if message["role"] == "assistant"
    }


def key(messages):
    return len(messages), *(each["content"] for each in messages if each["role"] == "user")


def converse(run, sample):
    os.environ["DEJARUN_RECORD"] = "0" if sample is None else "1"
    dejarun.configure(sample=sample)
    tau.converse(*tau.follow(run))


def measure():
    converse(RUNS[0], 1)
    totals = dict.fromkeys((1, 0, None), 0.0)
    for run in RUNS * 2:
        for sample in totals:
            totals[sample] += cpu_seconds(partial(converse, run, sample)) / len(RUNS) / 2
    kept, dropped, bare = totals.values()
    ratio_row("A recorded airline run, against the same unrecorded", kept, bare, "ms", 1.15)
    costs = dropped - bare, kept - bare
    ratio_row("What recording adds if sampling drops it, against if it is kept", *costs, "ms", 0.5)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        known = answers()
        serve_until_input_ends(chat_model(lambda body: known[key(body["messages"])]))
    else:
        with server_process("benchmarks.whole_runs") as url, tempfile.TemporaryDirectory() as root:
            dejarun.configure(traces=root)
            tau.client().base_url = f"{url}/v1"
            measure()
