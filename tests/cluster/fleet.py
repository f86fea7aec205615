"""A deployment of the shop agent, and workers that each have their own copy of it."""

import inspect
import shutil
import subprocess
import sys
from contextlib import ExitStack
from threading import Event, Lock

from dejarun.jobs import open_history
from tests.evals import shop
from tests.support.cli import Project
from tests.support.daemon import SETTINGS, Daemon
from tests.support.model import calls, chat_model, says

RECORD = """
import dejarun, shop, sys
for question in sys.argv[1:]:
    with dejarun.record(f"suites/runs/{question}.jsonl"):
        shop.answer(question)
"""


def looks_up_then_echoes(body):
    messages = body["messages"]
    if messages[-1]["role"] == "user" and messages[-1]["content"] == "order":
        return calls(("search_orders", {"customer_id": "C-7"}))
    return says(messages[1]["content"])


class Model:
    """Keeps the requests numbered in `stall` waiting, until `go_on` is set."""

    def __init__(self):
        self.reply, self.stall, self.go_on = looks_up_then_echoes, (), Event()
        self.asked = self.at_once = self.most_at_once = 0
        self._lock = Lock()

    def __call__(self, body):
        with self._lock:
            number = self.asked = self.asked + 1
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        if number in self.stall:
            self.go_on.wait(120)
        reply = self.reply(body)
        with self._lock:
            self.at_once -= 1
        return reply


class Fleet(Project):
    def __init__(self, folder, *questions, **settings):
        super().__init__(folder / "leader", {"config.yaml": SETTINGS | settings})
        self.held, self.model, self._copies = ExitStack(), Model(), 0
        url = self.held.enter_context(chat_model(self.model)).url
        self.held.callback(self.model.go_on.set)
        self.log = folder / "__pycache__/bodies.pyc"  # every kind of run writes bytecode for real
        self.log.parent.mkdir(exist_ok=True)
        self.env = {"SHOP_URL": url, "SHOP_LOG": str(self.log)}
        # A stalled request must wait for the test, however slow the machine is.
        self.write("shop.py", f"{inspect.getsource(shop)}_client.timeout = None\n")
        record = [sys.executable, "-c", RECORD, "hello", *questions]
        subprocess.run(record, cwd=self.root, env=self.env, check=True)
        self.model.asked = 0

    def close(self):
        self.held.close()

    def suite(self, name="live", **keys):
        suite = {"kind": "eval", "agent": "shop:answer", "dry_run": True, "env": self.env}
        suite["cases"] = [{"trace": "runs/hello.jsonl", "expect": [{"says": "hello"}]}]
        self.write(f"suites/{name}.yaml", suite | keys)

    def copy(self, *left_out):
        self._copies += 1
        folder = self.root.with_name(f"host{self._copies}")
        shutil.copytree(self.root, folder, ignore=shutil.ignore_patterns(".dejarun", *left_out))
        return Project(folder)

    def workers(self, count, slots=1, env=None):
        """They have the code and the suites, and no trace."""
        started = []
        for _ in range(count):
            host = self.copy("runs")
            worker = Daemon(host, env, ("worker", "--slots", slots))
            worker.host = host
            started.append(self.held.enter_context(worker))
        for worker in started:
            worker.sees("started")
        return started

    def daemon(self):
        daemon = self.held.enter_context(Daemon(self.copy()))
        daemon.sees("started")
        return daemon

    def begin(self, *arguments):
        process = self.held.enter_context(self.start("run", "--json", *arguments))
        self.held.callback(process.kill)
        return process

    def trials(self, job="live"):
        """Of the newest run, as stored."""
        with open_history(self.load()) as store:
            (run,) = store.history(job, limit=1)
            return [(trial.number, trial.status) for trial in store.trials(run.id)]
