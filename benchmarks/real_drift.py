"""Swap a real model's weights behind one name, and see whether an eval notices.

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
QUESTION = "I am customer C-7. What have I ordered?"
SUITE = """
    kind: eval
    agent: small_agent:answer
    dry_run: true
    concurrency: 1
    repeat: 5
    cases:
      - trace: list-orders.jsonl
        expect:
          - calls: {tool: search_orders, args: {customer_id: C-7}}
          - never_calls: refund
"""


def write_suite(project: Project) -> None:
    shutil.copy(small_agent.__file__, project.root)
    project.write("suites/support.yaml", SUITE)
    with dejarun.record(project.root / "suites/list-orders.jsonl"):
        small_agent.answer(QUESTION)


def main(serve: str, root: Path) -> int:
    project, port, output = Project(root), free_port(), ""
    for quantisation, nights in NIGHTS.items():
        with local_model(serve, quantisation, port) as os.environ["MODEL_URL"]:
            if not output:
                write_suite(project)
            for night in range(1, nights + 1):
                output = project.run("run", "support").text
                print(f"== {quantisation}, run {night}\n{output}", flush=True)
    return 0 if "drift_confirmed" in output and "Nothing of yours changed" in output else 1


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1], Path(folder)))
