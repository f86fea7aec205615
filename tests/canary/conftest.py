from contextlib import ExitStack

import pytest

from dejarun.canary import accepting
from dejarun.jobs.runner import open_history
from tests.support.cli import Project
from tests.support.http import Response, serve


class Site:
    """A third party. Each page is a reply, or a function of the request."""

    def __init__(self, stack, pages, tls):
        self.pages = dict(pages)
        self._server = stack.enter_context(serve(self._answer, tls))
        self.url, self.requests = self._server.url, self._server.requests

    def _answer(self, request):
        page = self.pages.get(request.path.partition("?")[0], Response("no", 404))
        return page(request) if callable(page) else page

    @property
    def paths(self):
        return [request.path for request in self.requests]


class Watch(Project):
    """A deployment with one canary job, "api"."""

    def define(self, *cases, **settings):
        named = [{"name": "one", **case} for case in cases]
        self.write("canaries/api.yaml", {**settings, "cases": named})

    def record(self, *arguments, env=None):
        ran = self.run("canary", "record", *arguments, env=env)
        assert ran.status == 0, ran.text
        return ran

    def start_with(self, *cases, env=None, **settings):
        self.define(*cases, **settings)
        return self.record("--samples", "1", env=env)

    def cases(self, env=None):
        ran = self.run("run", "api", "--json", env=env)
        assert ran.out, ran.err
        return ran.json()["jobs"][0]["cases"]

    def verdict(self, env=None):
        """The first case's status and codes. Its findings are left in `findings`."""
        case = self.cases(env)[0]
        self.findings = case["findings"]
        # A loaded machine can make any request slow.
        return case["status"], [item["code"] for item in self.findings if item["code"] != "slow"]

    def plan(self, *findings):
        """What accepting the changes behind these findings, or the last verdict's, would do."""
        changes = [each["change"] for each in findings or self.findings if "change" in each]
        deployment = self.load()
        with open_history(deployment) as store:
            return accepting.plan(deployment, store, "api", "one", changes)

    def accept(self, *findings):
        plan = self.plan(*findings)
        assert accepting.apply(self.load(), plan)
        return plan

    @property
    def baseline(self):
        return self.root / "canaries/baselines/api/one.json"

    def everything_written(self):
        return b"".join(file.read_bytes() for file in self.root.rglob("*") if file.is_file())


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(autouse=True)
def patient_impact(monkeypatch):
    """A loaded machine can take long to start a worker."""
    monkeypatch.setattr("dejarun.canary.impact.SECONDS", 120)


@pytest.fixture
def site():
    with ExitStack() as stack:
        yield lambda pages=(), tls=None: Site(stack, pages, tls)


@pytest.fixture
def watch(tmp_path):
    return Watch(tmp_path)


@pytest.fixture(autouse=True)
def _quick_workers(forked_workers):
    """No test here is about how a worker starts."""
