"""The 240 public tau-bench runs as a replay suite, against the agent alone.

Alone, the agent runs in a new process with its model in memory and nothing recorded. Both
sides pay for starting Python and importing the SDK.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.measure import (
    cpu_seconds_with_children,
    interleaved,
    ratio_row,
    row,
    wall_seconds,
)
from tests.support import REPO, tau
from tests.support.model import chat_model, completion

ROUNDS = 5


def agent_alone():
    import httpx2
    from openai import OpenAI

    def model(request):
        return httpx2.Response(200, json=completion(tau.next_answer(None)))

    http = httpx2.Client(transport=httpx2.MockTransport(model))
    client = OpenAI(base_url="http://127.0.0.1:9/v1", api_key="none", http_client=http)
    tau.client = lambda: client
    for run in tau.runs():
        tau.converse(*tau.follow(run))
        assert not any(tau.script.values())


def measure(project):
    with chat_model(tau.next_answer) as model:
        for number, run in enumerate(tau.runs()):
            tau.record(run, project.root / f"suites/runs/{number}.jsonl", model.url)
            model.requests.clear()

    def alone():
        command = [sys.executable, "-m", "benchmarks.real_runs", "alone"]
        subprocess.run(command, env=os.environ | {"DEJARUN_RECORD": "0"}, check=True)

    def suite(workers, sandbox=True):
        spec = {"kind": "replay", "agent": "tests.support.tau:converse", "dry_run": True}
        spec |= {"concurrency": workers, "cases": [{"trace": "runs/*.jsonl"}]}
        spec["sandbox"] = sandbox and "required"
        project.write("suites/tau.yaml", spec)
        ran = project.run_process("run", env={"PYTHONPATH": str(REPO)}, timeout=900)
        assert ran.status == 0, ran.text

    costs = interleaved([partial(suite, 1), alone], ROUNDS, cpu_seconds_with_children)
    ratio_row("240 real runs as a suite, against the agent alone", *costs, "s", 1.5)
    costs = interleaved(
        [partial(suite, 1), partial(suite, 1, False)], ROUNDS, cpu_seconds_with_children
    )
    ratio_row("The same with the sandbox, against without", *costs, "s", 1.05)
    one, two = interleaved([partial(suite, 1), partial(suite, 2)], ROUNDS, wall_seconds)
    measured = f"{one / two:.2f}x as fast ({two:.1f} s against {one:.1f} s)"
    row("The same on two workers, against one", measured, "at least 1.6x", one >= 1.6 * two)


if __name__ == "__main__":
    if sys.argv[1:] == ["alone"]:
        agent_alone()
    else:
        from tests.support.cli import Project  # not in the baseline's process, as it would pad it

        with tempfile.TemporaryDirectory() as folder:
            measure(Project(folder))
