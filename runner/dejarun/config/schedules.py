"""Parses schedules: five-field cron, shorthands such as `@daily`, or `every 5m`."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from itertools import takewhile

from cronsim import CronSim, CronSimError

from dejarun.common.durations import parse_duration

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORMS = 'Give five cron fields ("0 6 * * 1-5"), a name ("@daily") or an interval ("every 5m").'
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR = timedelta(days=365)


def validate_schedule(schedule: str) -> str:
    """Return a schedule with its spacing tidied, or raise ValueError if it is not valid."""
    next_run(schedule, _EPOCH, UTC)
    return " ".join(schedule.split())


def next_run(schedule: str, after: datetime, zone: tzinfo) -> datetime:
    """The first run strictly later than `after`, in UTC.

    Intervals count from the epoch, so a restart or a reload does not move them.
    """
    rule = _parse(schedule)
    if isinstance(rule, timedelta):
        return _EPOCH + ((after - _EPOCH) // rule + 1) * rule
    # Compared in UTC: inside the repeated hour cronsim can give a time that has passed.
    for local in CronSim(rule, after.astimezone(zone)):
        if (moment := local.astimezone(UTC)) > after:
            return moment
    raise ValueError(f'"{schedule}" never comes. Check its day and month.')


@cache
def runs_per_year(schedule: str | None) -> float:
    if schedule is None:
        return 365.0
    rule = _parse(schedule)
    if isinstance(rule, timedelta):
        return _YEAR / rule
    # Count days and times of day separately, as a year has half a million minutes.
    minute, hour, *calendar = rule.split()
    per_day = _count(f"{minute} {hour} * * *", timedelta(days=1))
    return float(per_day * max(1, _count(" ".join(["0", "0", *calendar]), _YEAR)))


def _count(cron: str, span: timedelta) -> int:
    start = datetime(2025, 1, 1, tzinfo=UTC)
    runs = CronSim(cron, start - timedelta(seconds=1))
    return sum(1 for _ in takewhile(lambda run: run < start + span, runs))


def _parse(schedule: str) -> str | timedelta:
    words = schedule.lower().split()
    if len(words) > 1 and words[0] in ("every", "@every"):
        return _interval(schedule, schedule.split()[1:])  # not lower-cased: M is not m
    cron = _NICKNAMES.get(" ".join(words), " ".join(words))
    if len(cron.split()) != 5:
        raise ValueError(f'"{schedule}" is not a schedule. {_FORMS}')
    # cronsim reads "sun" as 0 only, so no range could end with it.
    cron = re.sub(r"(?<!sun)(?<!\b0)-sun\b", "-7", cron)
    try:
        CronSim(cron, _EPOCH)
    except CronSimError as error:
        raise ValueError(
            f'"{schedule}" has a {str(error).lower()}. The fields are minute (0-59), hour (0-23), '
            "day-of-month (1-31), month (1-12) and day-of-week (0-7, where 0 and 7 are Sunday)."
        ) from None
    return cron


def _interval(schedule: str, words: list[str]) -> timedelta:
    if len(words) == 1 and words[0].isalpha():  # "every hour"
        words = ["1", *words]
    try:
        interval = parse_duration(" ".join(words))
    except ValueError:
        raise ValueError(f'"{schedule}" is not a schedule. {_FORMS}') from None
    if interval < timedelta(seconds=1):
        raise ValueError(f'"{schedule}" is too often. The shortest interval is 1s.')
    return interval
