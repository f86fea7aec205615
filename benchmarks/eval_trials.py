"""A trial of one in-memory model call, stored, beside Inspect. Workers and their start count."""

import runpy
import tempfile
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes

import dejarun
from benchmarks.measure import cpu_seconds_with_children, interleaved, row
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


def say_yes(*request):
    """Without a usage, Inspect's mock model would download a tokenizer to count one."""
    output = ModelOutput.from_content("mockllm/model", "yes")
    output.usage = ModelUsage(input_tokens=4, output_tokens=1, total_tokens=5)
    return output


def main(root):
    case = {"trace": "run.jsonl", "expect": [{"says": "yes"}]}
    suite = {"kind": "eval", "agent": "trivial:answer", "concurrency": 1, "repeat": TRIALS}
    project = Project(root, {"trivial.py": AGENT, "suites/trivial.yaml": suite | {"cases": [case]}})
    answer = runpy.run_path(str(root / "trivial.py"), run_name="trivial")["answer"]
    with dejarun.record(root / "suites/run.jsonl"):
        answer("Is it on?")

    def with_dejarun():
        assert runner.run("trivial").summary.trials.passed == TRIALS

    def with_inspect():
        model = get_model("mockllm/model", custom_outputs=say_yes)
        samples = [Sample("Is it on?", target="yes") for _ in range(TRIALS)]
        task = inspect_ai.Task(samples, scorer=includes())
        [log] = inspect_ai.eval(task, model, display="none", log_dir=str(root / "logs"))
        assert log.results.scores[0].metrics["accuracy"].value == 1

    with Runner(project.load()) as runner:
        costs = interleaved([with_dejarun, with_inspect], 5, cpu_seconds_with_children)
    ours, theirs = (seconds / TRIALS * 1000 for seconds in costs)
    row("A trivial eval trial, stored with its trace", f"{ours:.2f} ms", "at most 2 ms", ours <= 2)
    measured = f"{theirs / ours:.1f}x less ({theirs:.1f} ms)"
    row("The same against Inspect", measured, "at least 10x less", theirs >= 10 * ours)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
