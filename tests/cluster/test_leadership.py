from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from dejarun.jobs import Runner
from dejarun.store.database import lock_number
from tests.support.daemon import Carrier, Daemon, stored_runs, until, watching
from tests.support.database import new_database
from tests.support.http import Response, serve
from tests.support.servers import Postgres

pytestmark = pytest.mark.cluster


def role(daemon):
    return daemon.get("/healthz").json()["role"]


def cut_the_leaders_connection(database):
    holder = """
        SELECT pg_terminate_backend(pid) FROM pg_locks
        WHERE locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = :lock
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    """
    with sa.create_engine(database, poolclass=sa.NullPool).connect() as connection:
        assert connection.scalar(sa.text(holder), {"lock": lock_number("daemon")})


def fired_twice(project, job, seconds):
    runs = [run for run in stored_runs(project, job) if run.state == "finished"]
    periods = Counter(run.started.timestamp() // seconds for run in runs)
    return [period for period, count in periods.items() if count > 1]


def owe_a_run(fleet, **keys):
    """The yearly eval last ran long ago, so the first leader starts it at once."""
    fleet.suite(schedule="@yearly", **keys)
    with Runner(fleet.load()) as runner:
        long_ago = datetime.now(UTC) - timedelta(days=800)
        runner.store.set_note("live", "daemon.covered", long_ago.isoformat())


def test_a_job_fires_once_and_the_standby_takes_over_with_the_waiting_alert(tmp_path, database):
    with serve(Carrier()) as carrier, serve(lambda request: Response(status=503)) as hook:
        alerts = [{"type": "webhook", "url": hook.url}]
        project = watching(
            tmp_path, carrier.url, ["carrier"], "every 4s", database=database, alerts=alerts
        )
        with Daemon(project) as leader:
            leader.sees("leading")
            with Daemon(project) as standby:
                standby.sees("standing_by")
                assert (role(leader), role(standby)) == ("leader", "standby")
                carrier.handler.broken = {"/carrier"}
                leader.sees("delivery_failed")
                leader.sees("run_finished", 2)
                assert not standby.events("run_started") + standby.events("delivery_failed")
                leader.kill()
                accepted = []
                hook.handler = lambda request: accepted.append(request.json) or {}
                standby.sees("delivered")
                standby.sees("run_finished", 2)
                assert role(standby) == "leader"
                carrier.handler.broken = set()
                standby.until(lambda: len(accepted) >= 2)
                assert standby.stop() == 0
    assert [alert["state"] for alert in accepted] == ["firing", "resolved"]
    assert not fired_twice(project, "carrier", 4)


def test_an_eval_whose_leader_is_killed_is_made_up_for_and_counts_once(fleet_of, database, redis):
    fleet = fleet_of(database=database, broker=redis.url)
    owe_a_run(fleet, repeat=5, concurrency=1)
    fleet.workers(1)
    fleet.model.stall = (3,)
    leader = fleet.daemon()
    standby = fleet.daemon()
    until(lambda: fleet.model.asked == 3)
    leader.kill()
    # The only slot comes free without the model's answer: the dead job's trial is dropped.
    standby.sees("run_finished", status="pass")
    assert [run.state for run in stored_runs(fleet, "live")] == ["interrupted", "finished"]
    assert fleet.trials() == [(number, "pass") for number in range(1, 6)]
    assert fleet.model.asked == 3 + 5
    assert not redis.client().keys("dejarun:task:*")


def test_a_leader_that_loses_its_connection_stops_and_its_run_is_made_up_for(fleet_of, database):
    fleet = fleet_of(database=database)
    owe_a_run(fleet, repeat=5, concurrency=1)
    fleet.model.stall = (2,)
    first = fleet.daemon()
    second = fleet.daemon()
    until(lambda: fleet.model.asked == 2)
    cut_the_leaders_connection(database)
    first.sees("standing_by")
    second.sees("run_skipped")
    assert (role(first), role(second)) == ("standby", "leader")
    fleet.model.go_on.set()
    second.sees("run_finished", status="pass")
    assert [run.state for run in stored_runs(fleet, "live")] == ["interrupted", "finished"]
    assert fleet.model.asked == 2 + 5
    assert second.stop() == 0
    first.sees("leading", 2)
    assert first.stop() == 0
    assert len(stored_runs(fleet, "live")) == 2


def test_a_daemon_schedules_nothing_while_postgresql_is_down_and_then_leads_again(tmp_path):
    with Postgres() as server, new_database(server.url) as url, serve(Carrier()) as carrier:
        project = watching(tmp_path, carrier.url, ["carrier"], database=url)
        with Daemon(project) as daemon:
            daemon.sees("run_finished")
            server.stop()
            daemon.sees("standing_by")
            started = len(daemon.events("run_started"))
            daemon.sees("database_failed")
            assert daemon.get("/healthz").status_code == 503
            assert len(daemon.events("run_started")) == started
            finished = len(daemon.events("run_finished"))
            server.start()
            daemon.sees("run_finished", finished + 2)
            assert role(daemon) == "leader"
            assert daemon.stop() == 0
    assert "Traceback" not in daemon.log


def test_a_run_whose_locks_were_lost_does_not_count(fleet_of):
    with Postgres() as server, new_database(server.url) as url:
        fleet = fleet_of(database=url)
        fleet.suite(repeat=1)
        fleet.model.stall = (1,)
        run = fleet.begin()
        until(lambda: fleet.model.asked)
        server.stop()
        server.start()
        fleet.model.go_on.set()
        assert run.wait(120) == 3
        assert [run.state for run in stored_runs(fleet, "live")] == ["interrupted"]
