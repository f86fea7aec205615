from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from dejarun.config.schedules import next_run, runs_per_year, validate_schedule

NEW_YORK = ZoneInfo("America/New_York")
# Santiago and Havana change their clocks at midnight, and Lord Howe by half an hour.
_NAMES = ["America/New_York", "Europe/London", "America/Santiago", "America/Havana"]
ZONES = [ZoneInfo(name) for name in [*_NAMES, "Australia/Lord_Howe", "Asia/Kolkata"]]


def a_year_of(schedule, zone):
    moment, runs = datetime(2027, 1, 1, tzinfo=zone) - timedelta(seconds=1), []
    while (moment := next_run(schedule, moment, zone)) < datetime(2028, 1, 1, tzinfo=zone):
        runs.append(moment)
    return runs


@pytest.mark.parametrize("zone", ZONES, ids=str)
@pytest.mark.parametrize("schedule", ["30 1 * * *", "15 2 * * *", "@daily", "30 23 * * *"])
def test_a_daily_job_runs_once_on_every_day_of_a_year(schedule, zone):
    days = Counter(run.astimezone(zone).date() for run in a_year_of(schedule, zone))
    assert len(days) == 365
    assert set(days.values()) == {1}


@pytest.mark.parametrize("zone", ZONES[:4], ids=str)
def test_an_hourly_job_keeps_its_pace_all_year(zone):
    runs = a_year_of("@hourly", zone)
    assert len(runs) == 8760
    assert {b - a for a, b in pairwise(runs)} == {timedelta(hours=1)}


@pytest.mark.parametrize("zone", ZONES, ids=str)
def test_every_hour_of_chosen_days_stays_on_those_days(zone):
    runs = [run.astimezone(zone) for run in a_year_of("0 * * * 0", zone)]
    assert {run.isoweekday() for run in runs} == {7}
    assert len({run.date() for run in runs}) == 52


@pytest.mark.parametrize(
    ("schedule", "after", "expected"),
    [
        ("30 2 * * *", "2027-03-14T00:00-05:00", "2027-03-14T03:00-04:00"),
        ("0 0 * * *", "2027-03-14T00:00-05:00", "2027-03-15T00:00-04:00"),
        ("30 1 * * *", "2027-11-07T01:10-05:00", "2027-11-08T01:30-05:00"),
        ("*/15 * * * *", "2027-11-07T01:50-04:00", "2027-11-07T01:00-05:00"),
        ("0 9 * * 1-5", "2027-01-01T10:00-05:00", "2027-01-04T09:00-05:00"),
        ("0 9 * * mon-fri", "2027-01-01T10:00-05:00", "2027-01-04T09:00-05:00"),
        ("0 9 * * 0", "2027-01-01T10:00-05:00", "2027-01-03T09:00-05:00"),
        ("0 9 * * 7", "2027-01-01T10:00-05:00", "2027-01-03T09:00-05:00"),
        ("0 9 15 * 1", "2027-01-12T00:00-05:00", "2027-01-15T09:00-05:00"),
        ("0 0 29 2 *", "2027-01-01T00:00-05:00", "2028-02-29T00:00-05:00"),
        ("@Weekly", "2027-01-01T00:00-05:00", "2027-01-03T00:00-05:00"),
        ("every 5m", "2027-01-01T10:03:59.5Z", "2027-01-01T10:05Z"),
        ("every 5 minutes", "2027-01-01T10:05Z", "2027-01-01T10:10Z"),
        ("Every hour", "2027-11-07T01:00-04:00", "2027-11-07T01:00-05:00"),
    ],
)
def test_next_run(schedule, after, expected):
    found = next_run(schedule, datetime.fromisoformat(after), NEW_YORK)
    assert found == datetime.fromisoformat(expected)
    assert found.tzinfo is UTC


@pytest.mark.parametrize(
    ("schedule", "says"),
    [
        ("0 0 6 * * *", "five cron fields"),
        ("@reboot", "five cron fields"),
        ("every 5", "five cron fields"),
        ("every 6M", "five cron fields"),
        ("", "five cron fields"),
        ("61 * * * *", "bad minute"),
        ("0 0 30 2 *", "bad day-of-month"),
        ("0 0 */20 2 5#5", "never comes"),
        ("every 10ms", "too often"),
    ],
)
def test_bad_schedules_are_explained(schedule, says):
    with pytest.raises(ValueError, match=says):
        validate_schedule(schedule)


@pytest.mark.parametrize(
    ("schedule", "runs"),
    [
        (None, 365),
        ("@daily", 365),
        ("* * * * *", 525_600),
        ("0 9,17 * * 1-5", 522),
        ("every 30m", 17_520),
        ("0 0 29 2 *", 1),
    ],
)
def test_runs_per_year(schedule, runs):
    assert runs_per_year(schedule) == runs


@pytest.mark.parametrize(
    ("days", "weekdays"),
    [
        ("sat-sun", {6, 7}),
        ("MON-SUN", {*range(1, 8)}),
        ("sun-sun", {7}),
        ("tue,5-sun", {2, 5, 6, 7}),
    ],
)
def test_a_range_of_days_can_end_on_sunday(days, weekdays):
    assert {run.isoweekday() for run in a_year_of(f"0 3 * * {days}", UTC)} == weekdays
