"""CPU time of a trivial trial, stored with its trace: the job's and its worker's together.

python -m benchmarks.eval_trials
"""

import resource
import runpy
import tempfile
from pathlib import Path

import dejarun
from dejarun.jobs import Runner
from tests.support.cli import Project

TRIALS = 1000
AGENT = """
import dejarun

@dejarun.tool(effect="model")
def complete(prompt: str) -> str:
    return "yes"

@dejarun.agent
def answer(question: str) -> str:
    return complete(question)
"""


def cpu() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def cost(project: Project, trials: int) -> float:
    case = {"trace": "run.jsonl", "expect": [{"says": "yes"}]}
    suite = {"kind": "eval", "agent": "trivial:answer", "concurrency": 1, "repeat": trials}
    project.write("suites/trivial.yaml", suite | {"cases": [case]})
    with Runner(project.load()) as runner:
        before = cpu()
        result = runner.run("trivial")
        spent = cpu() - before
    assert result.summary and result.summary.trials.passed == trials, result
    return spent


def main(root: Path) -> None:
    project = Project(root, {"trivial.py": AGENT})
    answer = runpy.run_path(str(root / "trivial.py"), run_name="trivial")["answer"]
    with dejarun.record(root / "suites/run.jsonl"):
        answer("Is it on?")
    cost(project, 1)  # imports
    start, whole = cost(project, 1), cost(project, TRIALS)
    print(f"a run of one trial: {start * 1000:.0f} ms")
    print(f"a run of {TRIALS:,}: {whole / TRIALS * 1000:.2f} ms a trial, its start included")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
