import gc
import os
import re
from contextlib import closing, nullcontext

import certifi
import pytest

from dejarun.boundary.core.settings import settings
from tests.support import SHARED
from tests.support.forked import Parent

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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from looking through the imported libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _frozen_again():
    """A replay that looks for a tool's other instances unfreezes all objects."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a daemon or a timeout, which leaves their core free."""
    return (os.cpu_count() or 1) + 1


def pytest_make_parametrize_id(val, argname):
    """Bytes are not named by their content: gzip's hold the time, so workers would disagree."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("public_data") and not (SHARED / "data").is_dir():
        pytest.skip("the public test data is not beside the checkout")


@pytest.fixture(scope="session", autouse=True)
def _one_certificate(tmp_path_factory):
    """Each new HTTP client loads every trusted certificate, and no test needs any of them."""
    first = re.search(r"(?s)-----BEGIN.*?END CERTIFICATE-----\n", certifi.contents())[0]
    (file := tmp_path_factory.mktemp("trusted") / "one.pem").write_text(first)
    os.environ["SSL_CERT_FILE"] = str(file)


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
    with closing(Parent()) as parent:
        yield parent


@pytest.fixture
def new_interpreters():
    """The test's workers and commands start as they do for a user, and are not forked."""


@pytest.fixture(autouse=True)
def forked_workers(request, _parent_of_workers):
    is_wanted = "new_interpreters" not in request.fixturenames
    with _parent_of_workers.in_use() if is_wanted else nullcontext():
        yield
