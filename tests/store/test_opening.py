import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dejarun.errors import ConfigError
from dejarun.store import StoreError, migrations, open_store, tables

NOW = datetime(2026, 1, 5, tzinfo=UTC)
SAMPLE = Path(__file__).parents[1] / "fixtures" / "store-0001.sql"


def differences_from_the_code(database):
    with sa.create_engine(database, poolclass=sa.NullPool).connect() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": tables.VERSION_TABLE}
        )
        assert context.get_current_revision() == tables.VERSION
        return compare_metadata(context, tables.metadata)


def test_a_new_database_has_the_schema_that_the_code_uses(store, database):
    assert differences_from_the_code(database) == []


def test_the_migrations_build_the_schema_that_the_code_uses(store, database, tmp_path):
    with sa.create_engine(database, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("DROP TABLE acceptances")
        connection.exec_driver_sql("UPDATE dejarun_version SET version_num = '0001'")
    for older in (database, f"sqlite:///{from_sample(tmp_path / 'a.db')}"):
        open_store(older).close()
        assert differences_from_the_code(older) == []
    assert migrations.known_versions()[0] == tables.VERSION


AT_ONCE = """
import sys
from dejarun.store import migrations, open_store
print(flush=True)
input()
open_store(sys.argv[1]).set_note("job", sys.argv[2], True)
"""


def test_several_processes_open_a_new_database_at_once(database):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", AT_ONCE, database, n], **pipes) for n in "abc"
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        process.communicate(timeout=120)
    with open_store(database) as store:
        assert [store.note("job", name) for name in "abc"] == [True] * 3


def test_a_newer_database_is_refused_by_name(store, database):
    with sa.create_engine(database, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("UPDATE dejarun_version SET version_num = '0999'")
    with pytest.raises(StoreError, match=r'version "0999", from a newer dejarun.*Upgrade'):
        open_store(database)


def from_sample(path, then="", sample=SAMPLE):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sample.read_text() + then)
    return path


def test_a_newer_file_is_left_untouched(tmp_path):
    path = from_sample(tmp_path / "a.db", "UPDATE dejarun_version SET version_num = '0999';")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="0999"):
        open_store(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_the_sample_of_the_first_schema_is_read(tmp_path):
    with open_store(from_sample(tmp_path / "a.db")) as store:
        latest = store.latest()
        assert latest["carrier"].result.cases[0].findings[0].path == "$.eta"
        assert latest["nightly"].state == "interrupted"
        assert store.trials(latest["nightly"].id)[0].input_tokens == 120
        assert store.note("carrier", "sample") == {"seen": 1}
        assert store.open_incidents()[0].last_sent["pager"].revision == 1
        assert store.waiting_messages()[0].alerts[0].case == "tracking"
        assert store.silences(NOW)[0].reason == "migration"
        assert store.acceptances() == []


def test_the_sample_of_the_second_schema_is_read(tmp_path):
    sample = SAMPLE.with_name("store-0002.sql")
    with open_store(from_sample(tmp_path / "a.db", sample=sample)) as store:
        (accepted,) = store.acceptances("carrier")
        assert (accepted.by, accepted.findings[0].path) == ("noor", "$.eta")
        assert store.resolved_incidents()[0].id == accepted.incidents[0].id
        assert store.silences(NOW)[0].incident == "f47d4b2dafc78b01"


def test_the_state_folder_is_private_and_ignored_by_git(tmp_path):
    folder = tmp_path / "odd %20?# name"
    with open_store(folder / "dejarun.db") as store:
        store.start_run("a", "canary", NOW)
        private = [folder, *folder.glob("dejarun.db*")]
        assert folder / "dejarun.db-wal" in private
        assert {path.stat().st_mode & 0o077 for path in private} == {0}
    assert (folder / ".gitignore").read_text() == "*\n"


def test_a_folder_that_holds_other_things_is_not_hidden_from_git(tmp_path):
    (tmp_path / "agent.py").touch()
    open_store(tmp_path / "dejarun.db").close()
    assert not (tmp_path / ".gitignore").exists()


@pytest.mark.parametrize("damage", [lambda data: b"not SQLite\n" * 99, lambda data: data[:9000]])
def test_a_damaged_file_is_named_and_left_alone(tmp_path, damage):
    path = from_sample(tmp_path / "a.db")
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(StoreError, match=r"a\.db is damaged.*backup"):
        open_store(path)
    assert path.read_bytes() == damaged


def test_a_locked_database_says_so_can_be_read_and_recovers(tmp_path):
    path = tmp_path / "a.db"
    with open_store(path, timeout=0.05) as store, closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="is locked by another program"):
            store.start_run("a", "canary", NOW)
        assert store.history("a") == []
        other.rollback()
        assert store.run(store.start_run("a", "canary", NOW)).state == "running"


def test_a_full_database_says_so_and_keeps_what_it_had(tmp_path):
    def cap(connection, record):
        connection.execute("PRAGMA max_page_count = 64")

    sa.event.listen(sa.Pool, "connect", cap)
    try:
        with open_store(tmp_path / "a.db") as store:
            store.set_note("a", "key", "small")
            with pytest.raises(StoreError, match="the disk is full"):
                store.set_note("a", "key", "x" * 500_000)
            assert store.note("a", "key") == "small"
    finally:
        sa.event.remove(sa.Pool, "connect", cap)


@pytest.mark.parametrize("url", ["mysql://me:hunter2@db/x", "postgresql://me:hunter2@db:x/y"])
def test_a_url_that_is_not_taken_is_not_repeated(url):
    with pytest.raises(ConfigError, match="Write it like postgresql://") as raised:
        open_store(url)
    assert "hunter2" not in str(raised.value)
