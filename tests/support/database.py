"""An empty database: SQLite, or a new one on the server that DEJARUN_TEST_POSTGRES names."""

import os
import secrets
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from dejarun.store import open_store


@pytest.fixture
def database(tmp_path):
    server = os.environ.get("DEJARUN_TEST_POSTGRES")
    if not server:
        yield f"sqlite:///{tmp_path}/state/dejarun.db"
        return
    with new_database(server) as url:
        yield url


@contextmanager
def new_database(server):
    url, name = sa.make_url(server).set(drivername="postgresql+psycopg"), secrets.token_hex(8)
    admin = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE test_{name}")
    yield url.set(database=f"test_{name}").render_as_string(hide_password=False)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"DROP DATABASE test_{name} WITH (FORCE)")


@pytest.fixture
def store(database):
    with open_store(database) as opened:
        yield opened
