import os
from contextlib import closing

import pytest

from dejarun.boundary.core.settings import settings
from tests.support import SHARED

# No test reaches past loopback: exporters are off, and SDK defaults lead to a closed port.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    OTEL_SDK_DISABLED="true",
    OPENAI_BASE_URL="http://127.0.0.1:9/v1",
    ANTHROPIC_BASE_URL="http://127.0.0.1:9",
)
for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "DEJARUN_RECORD"):
    os.environ.pop(name, None)


def pytest_make_parametrize_id(val, argname):
    """Bytes are not named by their content: gzip's hold the time, so workers would disagree."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("public_data") and not (SHARED / "data").is_dir():
        pytest.skip("the public test data is not beside the checkout")


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    """Where an agent records outside any block."""
    monkeypatch.setenv("DEJARUN_TRACES", str(tmp_path / "traces"))
    return tmp_path / "traces"


@pytest.fixture(autouse=True)
def default_settings():
    yield
    vars(settings).clear()


@pytest.fixture
def path(tmp_path):
    """For one trace."""
    return tmp_path / "run.jsonl"


@pytest.fixture(scope="session")
def _parent_of_workers():
    from tests.support.forked import Parent

    with closing(Parent("httpx", "httpcore", "anyio")) as parent:
        yield parent


@pytest.fixture
def forked_workers(_parent_of_workers):
    """Workers start from a process that has done their common imports."""
    with _parent_of_workers.in_use():
        yield
