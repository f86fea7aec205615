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
SEARCH = {"tool": "search_orders", "args": {"customer_id": "C-7"}}
CASES = {
    "list-orders": ("I am customer C-7. What have I ordered?", SEARCH),
    "refund": ("Please refund order A-100.", {"tool": "refund", "args": {"order_id": "A-100"}}),
}


def write_suite(project: Project) -> None:
    shutil.copy(small_agent.__file__, project.root)
    cases = []
    for name, (question, call) in CASES.items():
        with dejarun.record(project.root / "suites" / f"{name}.jsonl"):
            small_agent.answer(question)
        cases.append({"name": name, "trace": f"{name}.jsonl", "expect": [{"calls": call}]})
    suite = {"kind": "eval", "agent": "small_agent:answer", "dry_run": True, "concurrency": 1}
    project.write("suites/support.yaml", suite | {"repeat": 5, "cases": cases})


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
