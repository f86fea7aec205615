import shutil
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import pytest

from dejarun import config
from dejarun.jobs import Runner
from dejarun.runtime.context import Selection
from dejarun.trace.storage.folder import TraceFolder
from dejarun.trace.storage.marks import mark_file
from dejarun.workers.local import LocalWorkers
from tests.evals import shop as agent
from tests.support.cli import Project
from tests.support.model import chat_model, says


class Shop(Project):
    """A deployment of the shop agent, with a model that follows a script."""

    def __init__(self, root):
        super().__init__(root)
        shutil.copy(agent.__file__, root / "shop.py")
        self.log = root / "__pycache__/bodies.pyc"  # every kind of run writes bytecode for real
        self.log.parent.mkdir(exist_ok=True)
        self.traces = TraceFolder(root / "traces")
        self.reply = None

    def script(self, *messages):
        """The answer to each turn of a conversation, or a function of the request for it."""

        def reply(body):
            turn = sum(message["role"] == "assistant" for message in body["messages"])
            message = messages[turn] if turn < len(messages) else says("Done.")
            return message(body) if callable(message) else message

        self.reply = reply

    def record(self, *messages, question="Where is my order?"):
        """Returns the trace's path. The log of bodies starts afresh after it."""
        self.script(*messages)
        before = {summary.id for summary in self.traces.list()}
        with suppress(KeyError):
            agent.answer(question)
        self.log.write_text("")
        self.model.requests.clear()
        (new,) = (each for each in self.traces.list() if each.id not in before)
        return new.location

    def mark(self, location, reason="wrong", call=None):
        mark_file(location, reason, call)

    def suite(self, *cases, **keys):
        base = {"kind": "eval", "agent": "shop:answer", "dry_run": True, "repeat": 1}
        self.write("suites/live.yaml", base | {"concurrency": 1, "cases": list(cases)} | keys)

    @contextmanager
    def runner(self, **options):
        with Runner(config.load(self.config), **options) as runner:
            yield runner

    def evaluate(self, *cases, repeat=None, **options):
        selection = Selection(cases, repeat) if cases or repeat else None
        with self.runner(**options) as runner:
            result = runner.run("live", selection)
            (run,) = runner.store.history("live", limit=1, ad_hoc=True)
            self.trials = runner.store.trials(run.id)
        return result


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shop = Shop(Path(tmp_path))
    with chat_model(lambda body: shop.reply(body)) as shop.model:
        monkeypatch.setenv("SHOP_URL", shop.model.url)
        monkeypatch.setenv("SHOP_LOG", str(shop.log))
        yield shop


@pytest.fixture
def kept_workers(monkeypatch):
    """Real workers, started once for all of a test's runs: starting one is most of a run's cost."""
    pools, start = {}, LocalWorkers.__call__

    def reuse(self, *, concurrency, env=None, sandbox=None):
        if (key := repr([env, sandbox])) not in pools:
            pools[key] = stack.enter_context(
                start(self, concurrency=concurrency, env=env, sandbox=sandbox)
            )
        return nullcontext(pools[key])

    with ExitStack() as stack:
        monkeypatch.setattr(LocalWorkers, "__call__", reuse)
        yield
