"""Swap a real model's weights behind one name, and see whether two evals notice.

    python -m benchmarks.real_drift SERVE

SERVE takes SIZE QUANTISATION PORT, and serves SmolLM2 on loopback under the name "support".
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import dejarun
from tests.evals import small_agent
from tests.evals.local_model import free_port, local_model
from tests.support.cli import Project

NIGHTS = {"Q4_0": 3, "Q8_0": 2}
# The only one: after another question, the server's prompt cache tips this close call back.
QUESTION = "I am customer C-7. What have I ordered?"
SUITE = {"kind": "eval", "agent": "small_agent:answer", "dry_run": True, "concurrency": 1}
EXPECT = [
    {"calls": {"tool": "search_orders", "args": {"customer_id": "C-7"}}},
    {"never_calls": "refund"},
]
ALERTS = {"expected": "drift_confirmed", "watched": "behaviour_changed"}


def write_suites(project: Project) -> None:
    """One with an expectation, and one of reference runs alone."""
    shutil.copy(small_agent.__file__, project.root)
    case = {"trace": "list-orders.jsonl", "expect": EXPECT}
    project.write("suites/expected.yaml", SUITE | {"repeat": 5, "cases": [case]})
    project.write("suites/watched.yaml", SUITE | {"repeat": 5, "seed": {}})
    with dejarun.record(project.root / "suites/list-orders.jsonl"):
        small_agent.answer(QUESTION)
    dejarun.configure(traces=project.root / "traces")
    small_agent.answer(QUESTION)


def main(serve: str, root: Path) -> int:
    project, port, printed = Project(root), free_port(), {}
    for quantisation, nights in NIGHTS.items():
        with local_model(serve, quantisation, port) as os.environ["MODEL_URL"]:
            if not printed:
                write_suites(project)
            for night in range(1, nights + 1):
                printed = {job: project.run("run", job).text for job in ALERTS}
                print(f"== {quantisation}, run {night}", *printed.values(), sep="\n", flush=True)
    return int(not all(code in printed[job] for job, code in ALERTS.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1], Path(folder)))
