"""A user's folder: the shop agent, a deployment, and a model on loopback."""

import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import ModuleType

import time_machine

import dejarun
from tests.support.cli import Project
from tests.support.model import calls, says

NEW_PROMPT = ("Be brief.", "Be kind.")
PLEASE_REFUND = "Refund C-7"


def days_ago(days):
    return time_machine.travel((datetime.now(UTC) - timedelta(days=days)).timestamp())


def shop_model(body):
    """Looks up the customer that the question ends with, and refunds if it is asked to."""
    messages = body["messages"]
    question, results = messages[1]["content"], sum(m["role"] == "tool" for m in messages)
    customer = question.split()[-1]
    if results == 0:
        return calls(("search_orders", {"customer_id": customer}))
    if results == 1 and question.startswith("Refund"):
        return calls(("refund", {"order_id": f"order-of-{customer}"}))
    return says(f"Done for {customer}.")


class Desk(Project):
    def __init__(self, root, model):
        super().__init__(root, {"shop.py": Path(__file__).with_name("shop.py").read_bytes()})
        self.model, self._module = model, None

    def edit(self, old, new):
        source = (self.root / "shop.py").read_text()
        assert old in source
        self.write("shop.py", source.replace(old, new).encode())
        self._module = None

    def answer(self, question):
        if self._module is None:
            self._module = sys.modules["shop"] = ModuleType("shop")
            file = self._module.__file__ = str(self.root / "shop.py")
            exec(compile(Path(file).read_text(), file, "exec"), vars(self._module))
        return self._module.answer(question)

    def in_production(self, question="Orders of C-7"):
        """Returns the trace's id."""
        before = set(self.root.glob("traces/*.jsonl"))
        self.answer(question)
        (path,) = set(self.root.glob("traces/*.jsonl")) - before
        return path.suffixes[-2][1:]

    def trace(self, run_id):
        (path,) = self.root.glob(f"traces/*.{run_id}.jsonl")
        return path

    def suite(self, *questions, **keys):
        """Records support/0.jsonl and so on, and forgets what ran meanwhile."""
        paths = [self.root / f"suites/support/{n}.jsonl" for n in range(len(questions))]
        for path, question in zip(paths, questions, strict=True):
            with dejarun.record(path):
                self.answer(question)
        suite = {"kind": "replay", "agent": "shop:answer", "dry_run": True, "concurrency": 1}
        self.write("suites/support.yaml", suite | {"cases": [{"trace": "support/*.jsonl"}]} | keys)
        self.ran()
        self.model.requests.clear()
        return paths

    def ran(self):
        """The tool bodies that ran since this was last called."""
        log = self.root / "__pycache__"
        words = log.read_text().split() if log.exists() else []
        log.write_text("")
        return words

    def statuses(self, job="support"):
        return [
            case["status"] for case in self.run("run", job, "--json").json()["jobs"][0]["cases"]
        ]
