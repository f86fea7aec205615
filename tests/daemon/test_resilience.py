"""A clock that is set, many jobs at once, and the daemon's own failure."""

import sys
from datetime import UTC, datetime
from threading import Event
from unittest.mock import patch

import pytest

from dejarun.daemon.health import Health
from dejarun.daemon.monitoring import Distress
from dejarun.daemon.scheduler import ClockWatch, ScheduledTask, Scheduler
from dejarun.jobs import Runner
from tests.daemon.test_scheduler import Clock
from tests.support import cli
from tests.support.daemon import Carrier, Daemon, stored_runs, until, watching
from tests.support.http import Response, serve

SHIFTED = """
import os, pathlib, runpy, threading, time, time_machine
clock = time_machine.travel(time.time()).start()

def shift(file=pathlib.Path("shift")):
    while not time.sleep(0.05):
        if file.exists() and (seconds := file.read_text()):
            file.unlink()
            clock.shift(float(seconds))

threading.Thread(target=shift, daemon=True).start()
runpy.run_module("dejarun", run_name="__main__")
"""


def test_jobs_and_alerts_go_on_when_the_clock_jumps_ahead_and_is_corrected(tmp_path):
    with serve(carrier := Carrier()) as api, serve(lambda request: "ok") as inbox:
        project = watching(tmp_path, api.url, ["a"], alerts=[{"type": "webhook", "url": inbox.url}])
        with (
            patch.object(cli, "COMMAND", [sys.executable, "-c", SHIFTED]),
            Daemon(project) as daemon,
        ):
            for steps, days in enumerate((400, -400), 1):
                daemon.sees("run_finished", len(daemon.events("run_finished")) + 2)
                project.write("shift", str(days * 86400))
                daemon.sees("clock_stepped", steps)
            carrier.broken = {"/a"}
            daemon.until(lambda: inbox.requests)
            assert daemon.get("/api/jobs").json()["jobs"][0]["status"] == "fail"
    assert stored_runs(project, "a")[0].id == 1  # nothing was taken for a year old


def test_a_leap_ahead_is_doubted_for_an_hour():
    clock, steady = Clock(), [0.0]
    watch = ClockWatch(clock, lambda: steady[0])
    clock.skip(days=9)
    assert (watch.is_trusted(), watch.step(), watch.is_trusted()) == (False, 9 * 86400, False)
    clock.skip(hours=1)
    steady[0] += 3600
    assert (watch.step(), watch.is_trusted()) == (0, True)


def test_only_so_many_jobs_run_at_once_and_evals_delay_no_canary():
    release, ran = Event(), []
    scheduler = Scheduler(Health(str), Clock())

    def task(lane, number):
        def run():
            ran.append(lane)
            return lane == "canary" or release.wait(60)

        return ScheduledTask(
            f"{lane}{number}", "@yearly", UTC, run, lambda: True, "job_failed", lane
        )

    tasks = [task(lane, number) for lane in ("eval", "canary") for number in range(9)]
    scheduler.follow(tasks, {"eval": 2, "canary": 3})
    until(lambda: ran.count("canary") == 9 and ran.count("eval") >= 2)
    assert ran.count("eval") == 2
    release.set()
    until(lambda: len(ran) == 18)
    scheduler.close()


def test_a_failing_daemon_tells_each_receiver_once_and_again_when_it_recovers(tmp_path):
    clock, health, answers = Clock(), Health(str), [Response(status=503)]
    with serve(lambda request: answers.pop() if answers else "ok") as inbox:
        pager = {"type": "pagerduty", "url": inbox.url, "routing_key": "k", "match": {"job": "x"}}
        with Runner(cli.Project(tmp_path, {"config.yaml": {"alerts": [pager]}}).load()) as runner:
            runner.store.alert_tables = None  # the store is no part of it
            distress = Distress(runner, health, clock)
            for seconds in range(0, 100, 5):
                if seconds == 10:
                    health.report("database_failed", "", "the disk is full")
                elif seconds == 60:
                    health.clear("database_failed")
                clock.skip(seconds=5)
                distress.watch()
    events = [request.json for request in inbox.requests]
    assert [event["event_action"] for event in events] == ["trigger", "trigger", "resolve"]
    assert len({event["dedup_key"] for event in events}) == 1
    assert "the disk is full" in events[1]["payload"]["summary"]
    assert "daemon_failing" in str(events[1]["payload"]["custom_details"])


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("kind", ["pagerduty", "alertmanager"])
def test_the_recovery_is_told_after_a_restart_and_not_by_another_daemon(tmp_path, kind):
    def watched(health):
        distress = Distress(runner, health, clock)
        for _ in range(3):
            clock.skip(seconds=5)
            distress.watch()
        return distress

    clock, failing = Clock(), Health(str)
    failing.report("database_failed", "", "the disk is full")
    with serve(lambda request: "ok") as inbox:
        receiver = {"type": kind, "url": inbox.url} | (
            {"routing_key": "k"} if kind == "pagerduty" else {}
        )
        project = cli.Project(tmp_path, {"config.yaml": {"alerts": [receiver]}})
        with Runner(project.load()) as runner:
            first = watched(failing)
            watched(Health(str))
            assert len(inbox.requests) == 1
            del first  # as when its process ends
            watched(Health(str))
            watched(Health(str))
    opened, resolved = (request.json for request in inbox.requests)
    if kind == "pagerduty":
        assert (resolved["event_action"], resolved["dedup_key"]) == ("resolve", opened["dedup_key"])
    else:
        assert resolved[0]["labels"] == opened[0]["labels"]
        assert datetime.fromisoformat(resolved[0]["endsAt"]) <= datetime.now(UTC)
