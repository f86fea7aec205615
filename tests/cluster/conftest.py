from contextlib import ExitStack, closing

import pytest

from tests.cluster.fleet import Fleet
from tests.cluster.hosts import flush
from tests.support.database import new_database
from tests.support.s3 import S3, moto_server
from tests.support.servers import Postgres, Redis


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    with new_database(postgres.url) as url:
        yield url


@pytest.fixture
def redis():
    with Redis(durable=True) as server:
        yield server


@pytest.fixture
def fleet_of(tmp_path):
    with ExitStack() as fleets:
        yield lambda *questions, **settings: fleets.enter_context(
            closing(Fleet(tmp_path, *questions, **settings))
        )


@pytest.fixture(scope="session")
def moto():
    with moto_server() as port:
        yield port


@pytest.fixture
def s3(moto, traces, tmp_path, monkeypatch):
    store = S3(moto)
    ours = {"DEJARUN_TRACES": store.url, "DEJARUN_SPOOL": str(tmp_path / "spool")}
    for name, value in (store.env | ours | {"DEJARUN_FLUSH_SECONDS": "100"}).items():
        monkeypatch.setenv(name, value)
    yield store
    monkeypatch.setenv("DEJARUN_FLUSH_SECONDS", "0")
    flush()
    store.stop()


@pytest.fixture(autouse=True)
def _real_processes(new_interpreters):
    """Each process here stands for a machine."""
