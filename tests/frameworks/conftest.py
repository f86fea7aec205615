import os
import shutil
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from dejarun.boundary.core import declarations
from dejarun.boundary.core.settings import settings
from dejarun.workers.local import LocalWorkers
from tests.frameworks.examples import Examples, files


@pytest.fixture(scope="session")
def _deployment(tmp_path_factory):
    """One folder and one pool of real workers: importing the SDKs is most of the cost."""
    project = Examples(tmp_path_factory.mktemp("examples"), files())
    shutil.copy(Path(__file__).with_name("crm_server.py"), project.root)
    shutil.copy(Path(__file__).with_name("crm_agents.py"), project.root)
    pools, start = {}, LocalWorkers.__call__

    def reuse(self, *, concurrency, env=None, sandbox=None):
        if (key := repr(env)) not in pools:
            pools[key] = stack.enter_context(start(self, concurrency=1, env=env))
        return nullcontext(pools[key])

    with ExitStack() as stack:
        yield project, reuse


@pytest.fixture
def examples(_deployment, monkeypatch):
    project, reuse = _deployment
    monkeypatch.setattr(LocalWorkers, "__call__", reuse)
    monkeypatch.chdir(project.root)
    monkeypatch.syspath_prepend(project.root)
    monkeypatch.setattr(declarations, "tools", {})
    monkeypatch.setattr(declarations, "agents", {})
    monkeypatch.setattr(settings, "mcp", {})
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "unused")
    yield project
    for name in os.listdir(project.root):
        if name.endswith(".py"):
            sys.modules.pop(name.removesuffix(".py"), None)
