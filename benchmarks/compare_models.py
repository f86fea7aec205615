"""`dejarun compare` on two GPT-4s' recorded answers: python -m benchmarks.compare_models [N]

A loopback server gives each model's answer to LLMDrift's 1,000 questions on prime numbers.
"""

import json
import os
import sys
import tempfile

import httpx

import dejarun
from tests.support import REPO, SHARED
from tests.support.cli import Project
from tests.support.model import chat_model, says

OLD, NEW = "gpt-4-0314", "gpt-4-0613"
CLIENT = httpx.Client(verify=False)  # loopback only


@dejarun.agent
def answer(question: str) -> str:
    body = {"model": OLD, "messages": [{"role": "user", "content": question}]}
    reply = CLIENT.post(f"{os.environ['PRIME_URL']}/v1/chat/completions", json=body)
    return reply.json()["choices"][0]["message"]["content"]


def measure(project, rows, shuffles):
    cases = []
    for number, row in enumerate(rows):
        with dejarun.record(project.root / f"suites/{number}.jsonl"):
            answer(row["query"])
        cases.append({"trace": f"{number}.jsonl", "expect": [{"says": f"[{row['reference']}]"}]})
    suite = {"kind": "eval", "agent": "benchmarks.compare_models:answer", "repeat": 1}
    project.write("suites/prime.yaml", suite | {"cases": cases})
    for seed in range(shuffles):
        ran = project.run("compare", "prime", "--b", f"model={NEW}", "--seed", seed, "--json")
        print(f"seed {seed}: {ran.json()['verdict']} after {ran.json()['pairs']} pairs", flush=True)
    print(project.run("compare", "prime", "--b", f"model={NEW}", "--seed", 0).text)


def full_run(project, model):
    (job,) = project.run("run", "--json", "--no-store").json()["jobs"]
    print(f"{model} passes {job['summary']['pass_rate']:.1%} of all {len(job['cases']):,} cases.")


def main(shuffles=20):
    lines = (SHARED / "data/model-drift/prime.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    answers, served = {row["query"]: row["answers"] for row in rows}, None

    def reply(body):
        return says(answers[body["messages"][0]["content"]][served or body["model"]])

    with chat_model(reply) as server, tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PRIME_URL": server.url, "PYTHONPATH": str(REPO)}
        measure(project := Project(folder), rows, shuffles)
        for served in (OLD, NEW):
            full_run(project, served)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
