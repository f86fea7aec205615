import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from dejarun.common.results import JobResult, TrialResult
from dejarun.store import Acceptance, Message, open_store
from dejarun.store.database import connect
from dejarun.store.tables import metadata
from tests.support.daemon import SETTINGS, Carrier, watching
from tests.support.http import Response, serve

pytestmark = pytest.mark.cluster

NOW = datetime(2027, 1, 5, 9, 30, 0, 123456, UTC)
ODD = "nul \0 surrogate \udc80 é"


def rows(location):
    database = connect(location)
    with database.read() as connection:
        found = {
            name: sorted(map(tuple, connection.execute(table.select())), key=repr)
            for name, table in metadata.tables.items()
        }
    database.engine.dispose()
    return found


@pytest.fixture
def moving(tmp_path, database):
    """A deployment with a row in every table, whose config.yaml now names PostgreSQL."""
    with serve(Carrier()) as carrier, serve(lambda request: Response(status=503)) as hook:
        alerts = [{"type": "webhook", "url": hook.url}]
        project = watching(tmp_path, carrier.url, ["carrier"], alerts=alerts)
        carrier.handler.broken = {"/carrier"}
        assert project.run("run").status == 1
        project.file, project.hook = tmp_path / ".dejarun/dejarun.db", hook
        with open_store(project.file) as store:
            run_id = store.start_run(ODD, "eval", NOW)
            for number in range(2500):
                store.add_trials(run_id, TrialResult(ODD, number, "pass", []))
            store.finish_run(run_id, JobResult.of(ODD, "eval", []), NOW)
            store.set_note(ODD, ODD, [ODD])
            with store.alert_tables(write=True) as tables:
                tables.save_acceptance(Acceptance("a", ODD, "eval", None, NOW, ODD, run_id, [], []))
            store.discard_run(store.start_run("pruned", "eval", NOW))
        project.write("canaries/other.yaml", {"cases": []})
        assert project.run("alerts", "silence", "other", "--for", "1h").status == 0
        project.write("config.yaml", SETTINGS | {"alerts": alerts, "database": database})
        yield project


def test_a_history_is_copied_whole_and_goes_on_where_it_was(moving, database):
    before = rows(moving.file)
    assert all(before.values())
    ran = moving.run("database", "copy")
    assert ran.status == 0, ran.text
    assert "2 runs, 2 results, 2,500 trials" in ran.out
    assert rows(database) == before == rows(moving.file)

    moving.hook.handler = lambda request: {}
    moving.hook.requests.clear()
    assert moving.run("run", "carrier").status == 1
    assert [request.json["state"] for request in moving.hook.requests] == ["firing"]
    with open_store(database) as store:
        assert [run.id for run in store.history("carrier")] == [4, 1]
        with store.alert_tables(write=True) as tables:
            tables.queue(Message("new", "other", "webhook", NOW + timedelta(days=1)))
        assert [message.id for message in store.waiting_messages()] == ["new"]


def test_a_copy_that_cannot_be_whole_copies_nothing(moving, database, tmp_path):
    def refused(*arguments):
        ran = moving.run("database", "copy", *arguments)
        assert ran.status == 2, ran.text
        return ran.err

    with open_store(moving.file) as store:
        with store.lock("daemon"):
            assert "Stop it first" in refused()
        store.start_run("nightly", "eval", NOW)
        assert "nightly is running" in refused()
    assert "There is no history at absent.db" in refused("absent.db")
    assert not (tmp_path / "absent.db").exists()
    with closing(sqlite3.connect(tmp_path / "shop.db")) as other:
        other.execute("CREATE TABLE orders (id)")
        assert "cannot be read as a history" in refused("shop.db")
        assert other.execute("SELECT name FROM sqlite_master").fetchall() == [("orders",)]
    assert "cannot be read as a history" in refused("config.yaml")

    with sa.create_engine(database, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("ALTER TABLE acceptances ADD CHECK (false)")  # the last table
    assert moving.run("database", "copy").status == 3
    assert not any(rows(database).values())

    moving.run("run", "carrier")
    held = rows(database)
    assert "already holds a history" in refused()
    assert rows(database) == held
