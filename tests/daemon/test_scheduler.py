"""Schedules, retries, lateness and the heartbeat, on an injected clock."""

from datetime import UTC, datetime, timedelta
from threading import Event
from zoneinfo import ZoneInfo

import pytest

from dejarun.daemon.health import Health
from dejarun.daemon.monitoring import Heartbeat
from dejarun.daemon.scheduler import ScheduledTask, Scheduler, ScheduleTrigger
from tests.support.daemon import until
from tests.support.http import Response, serve

NEW_YORK = ZoneInfo("America/New_York")


class Clock:
    def __init__(self):
        self.now = datetime(2027, 6, 1, tzinfo=UTC)

    def __call__(self):
        return self.now

    def skip(self, **length):
        self.now += timedelta(**length)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def health():
    return Health(hide=str)


@pytest.fixture
def scheduler(health, clock):
    scheduler = Scheduler(health, clock)
    yield scheduler
    scheduler.close()


def task(name, run, schedule="@yearly", missed=True):
    return ScheduledTask(name, schedule, UTC, run, lambda: missed, "job_failed")


def firings_in_2027(schedule):
    trigger, moment, found = ScheduleTrigger(schedule, NEW_YORK), None, []
    now = datetime(2027, 1, 1, tzinfo=NEW_YORK).astimezone(UTC) - timedelta(seconds=1)
    while (moment := trigger.get_next_fire_time(moment, now)).astimezone(NEW_YORK).year == 2027:
        found.append(moment.astimezone(NEW_YORK))
        now = moment
    return found


@pytest.mark.parametrize("schedule", ["30 1 * * *", "30 2 * * *", "0 0 * * *"])
def test_a_daily_job_runs_once_each_day_across_both_clock_changes(schedule):
    days = [moment.date() for moment in firings_in_2027(schedule)]
    assert len(days) == len(set(days)) == 365


def test_days_are_read_as_cron_reads_them():
    weekdays = {f"{moment:%a}" for moment in firings_in_2027("0 9 * * 1-5")}
    assert weekdays == {"Mon", "Tue", "Wed", "Thu", "Fri"}
    assert [moment.day for moment in firings_in_2027("0 9 13 1 7")] == [3, 10, 13, 17, 24, 31]


def test_a_suspend_or_a_clock_set_back_repeats_nothing(clock):
    trigger, day = ScheduleTrigger("@daily", UTC), timedelta(days=1)
    assert trigger.get_next_fire_time(clock.now - 30 * day, clock.now) == clock.now + day
    assert trigger.get_next_fire_time(clock.now, clock.now - day / 2) == clock.now + day


def test_a_long_task_neither_overlaps_itself_nor_delays_another(scheduler, health, clock):
    release, slow, quick = Event(), [], []
    tasks = [
        task("eval", lambda: slow.append(1) or release.wait(60), "every 1s"),
        task("canary", lambda: quick.append(1) or True, "every 1s"),
    ]
    scheduler.follow(tasks)
    until(lambda: slow)
    scheduler.follow(tasks[1:])  # removed and put back while it runs
    scheduler.tick()
    scheduler.follow(tasks)
    until(lambda: len(quick) >= 3)
    assert len(slow) == 1
    clock.skip(minutes=6)
    scheduler.tick()
    assert ("job_late", "eval") in [(each.code, each.subject) for each in health.problems()]
    assert health.state() == "failing"
    release.set()
    until(lambda: scheduler.tick() or health.state() == "ok")


def test_a_task_that_raises_is_reported_and_tried_again_before_its_next_time(
    scheduler, health, clock
):
    errors = [OSError("No space left on device"), SystemExit(3)]

    def run():
        if errors:
            raise errors.pop(0)
        return True

    def after(seconds):
        clock.skip(seconds=seconds)
        scheduler.tick()
        until(lambda: not scheduler.running())
        return [problem.message for problem in health.problems()]

    scheduler.follow([task("nightly", run)])
    assert after(0) == after(9) == ["nightly did not complete: No space left on device"]
    assert after(1) == ["nightly did not complete: SystemExit(3)"]
    assert after(60) == []


def test_a_reload_runs_nothing_again_and_moves_only_a_changed_schedule(scheduler):
    runs = []
    kept, waiting = task("a", lambda: runs.append("a") or True), task("b", None, missed=False)
    scheduler.follow([kept, waiting])
    until(lambda: not scheduler.running())
    before = scheduler.next_runs()
    scheduler.follow([kept, task("b", None, "0 0 29 2 *")])
    after = scheduler.next_runs()
    assert (runs, scheduler.running()) == (["a"], [])
    assert after["a"] == before["a"]
    assert (after["b"].month, after["b"].day) == (2, 29)


def test_the_heartbeat_is_sent_only_while_jobs_run_on_time(health, clock):
    with serve(lambda request: {}) as switch:
        heartbeat = Heartbeat(lambda: f"{switch.url}/ping/abc", lambda: False, health, clock)

        def pings_after(seconds):
            clock.skip(seconds=seconds)
            heartbeat.beat()
            return len(switch.requests)

        assert [pings_after(0), pings_after(60), pings_after(30), pings_after(30)] == [0, 1, 1, 2]
        for code in ("job_late", "job_failed", "database_failed", "nothing_scheduled"):
            health.report(code, "", "wrong")
            assert pings_after(60) == 2
            health.clear(code)
        switch.handler = lambda request: Response(status=404)
        assert pings_after(0) == 3
        assert [each.message for each in health.problems()] == ["The heartbeat URL answered 404."]
