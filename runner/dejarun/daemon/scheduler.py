"""Starts tasks when they are due, and notices when the wall clock is set."""

import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from threading import RLock, Thread

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from dejarun.config.schedules import next_run
from dejarun.daemon.health import Health, HealthCode, log
from dejarun.runtime.context import Clock

_GRACE = timedelta(minutes=5)
_RETRIES = tuple(timedelta(seconds=seconds) for seconds in (10, 60, 600, 3600))
_NOISE = 2.0  # seconds; a smaller jump of the clock is ignored
_LEAP, _DOUBT = 3600.0, 3600.0


class ScheduleTrigger(BaseTrigger):  # type: ignore[misc]
    """A trigger for a schedule. APScheduler's own mishandles weekday numbers and clock changes."""

    def __init__(self, schedule: str, zone: tzinfo) -> None:
        self._schedule, self._zone = schedule, zone

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        # From now, so that all the runs missed during a suspend become one.
        return next_run(self._schedule, max(previous_fire_time or now, now), self._zone)


@dataclass(frozen=True)
class ScheduledTask:
    """Something that the daemon does on a schedule."""

    name: str
    schedule: str
    zone: tzinfo
    run: Callable[[], bool]  # returns False to be retried soon
    missed: Callable[[], bool]  # whether a run came due while no daemon was up
    failure: HealthCode
    lane: str = ""  # tasks of one lane share its limit, and wait for no other lane


@dataclass
class _Entry:
    task: ScheduledTask
    due: datetime  # the earliest scheduled time that has not been run
    scheduled: bool = True  # a removed task is remembered until its run ends
    thread: Thread | None = None
    is_queued: bool = False
    owed: bool = False  # a run is wanted, whatever `missed` says
    attempts: int = 0
    retry: datetime | None = None


class Scheduler:
    """Starts tasks when they are due, and retries those that fail."""

    def __init__(self, health: Health, clock: Clock) -> None:
        self._health, self._clock = health, clock
        self._lock = RLock()
        self._entries: dict[str, _Entry] = {}
        self._open = True
        self._limits: Mapping[str, int] = {}
        self._queues: defaultdict[str, deque[_Entry]] = defaultdict(deque)
        self._busy = Counter[str]()
        # Fire inline: it only starts a thread, so no pool can fill up with long evals.
        self._timer = BackgroundScheduler(
            timezone=UTC,
            executors={"default": DebugExecutor()},
            job_defaults={"coalesce": True, "misfire_grace_time": None},
        )
        self._timer.start()

    def follow(self, tasks: Sequence[ScheduledTask], limits: Mapping[str, int] = {}) -> None:
        """Replace the scheduled tasks.

        A task whose schedule is unchanged keeps its next time, and a running one runs on.
        """
        self._limits = limits
        for name in self.next_runs().keys() - {task.name for task in tasks}:
            self._timer.remove_job(name)
            self._remove(name)
        for task in tasks:
            if self._update(task):
                self._set_timer(task)

    def follow_clock(self, *, went_back: bool) -> None:
        """Work out the next times again after the clock was set, so that no run looks late."""
        now = self._clock()
        with self._lock:
            entries = [entry for entry in self._entries.values() if entry.scheduled]
            for entry in entries:
                entry.due = next_run(entry.task.schedule, now, entry.task.zone)
                entry.retry = entry.retry and now
        for entry in entries if went_back else ():
            self._set_timer(entry.task)

    def _set_timer(self, task: ScheduledTask) -> None:
        trigger = ScheduleTrigger(task.schedule, task.zone)
        self._timer.add_job(self._fire, trigger, [task.name], id=task.name, replace_existing=True)

    def tick(self) -> None:
        """Retry what failed, and notice what is late."""
        self._timer.wakeup()  # its own timer stands still while the machine sleeps
        now = self._clock()
        with self._lock:
            for name, entry in list(self._entries.items()):
                if not entry.scheduled:
                    if not (entry.thread or entry.is_queued):
                        del self._entries[name]
                elif entry.retry and entry.retry <= now:
                    self._start(entry)
                elif entry.task.failure == "job_failed" and now > entry.due + _GRACE:
                    why = "its last run has not ended" if entry.thread else "it has not started"
                    if entry.is_queued:
                        why = f"it waits for its turn. Raise max_jobs.{entry.task.lane}"
                    due = f"{entry.due:%Y-%m-%d %H:%M} UTC"
                    self._health.report("job_late", name, f"{name} was due at {due}, but {why}.")
                else:
                    self._health.clear("job_late", name)
            for lane in list(self._queues):
                self._fill(lane)

    def next_runs(self) -> dict[str, datetime]:
        return {job.id: job.next_run_time for job in self._timer.get_jobs()}

    def running(self) -> list[str]:
        with self._lock:
            return [name for name, entry in self._entries.items() if entry.thread]

    def close(self) -> None:
        """Start nothing more. What is running goes on."""
        with self._lock:
            self._open = False
        self._timer.shutdown()

    def _remove(self, name: str) -> None:
        with self._lock:
            entry = self._entries[name]
            entry.scheduled = False
            self._health.clear("job_late", name)
            self._health.clear(entry.task.failure, name)

    def _update(self, task: ScheduledTask) -> bool:
        """Add or replace a task, and return whether its times have changed."""
        due = next_run(task.schedule, self._clock(), task.zone)
        with self._lock:
            entry = self._entries.setdefault(task.name, _Entry(task, due, scheduled=False))
            old, entry.task = entry.task, task
            if not entry.scheduled:
                entry.scheduled = True
                self._start(entry)
            elif (old.schedule, old.zone) == (task.schedule, task.zone):
                return False
            entry.due = due
            return True

    def _fire(self, name: str) -> None:
        with self._lock:
            if not (entry := self._entries.get(name)):
                return
            if entry.thread and entry.owed:
                message = f"{name} is due, but its last run has not ended. This run is skipped."
                log("run_skipped", message, logging.WARNING, job=name)
            entry.owed = True
            self._start(entry)

    def _start(self, entry: _Entry) -> None:
        if self._open and not (entry.thread or entry.is_queued):
            task, entry.retry, entry.is_queued = entry.task, None, True
            # A queued task counts as late only once it misses its next run.
            entry.due = next_run(task.schedule, self._clock(), task.zone)
            self._queues[task.lane].append(entry)
            self._fill(task.lane)

    def _fill(self, lane: str) -> None:
        queue = self._queues[lane]
        while self._open and queue and self._busy[lane] < self._limits.get(lane, math.inf):
            entry = queue.popleft()
            entry.is_queued = False
            if entry.scheduled:
                name = f"dejarun {entry.task.name}"
                entry.thread = Thread(
                    target=self._take_turn, args=[entry, lane], name=name, daemon=True
                )
                try:
                    entry.thread.start()
                    self._busy[lane] += 1
                except RuntimeError as error:  # the system is out of threads
                    self._finish(entry, False, error)

    def _take_turn(self, entry: _Entry, lane: str) -> None:
        try:
            self._work(entry)
        finally:
            with self._lock:
                self._busy[lane] -= 1
                self._fill(lane)

    def _work(self, entry: _Entry) -> None:
        try:
            missed = not entry.owed and entry.task.missed()
            with self._lock:
                entry.owed |= missed
                if not entry.owed:
                    self._finish(entry, True)
                    return
                task = entry.task
                entry.due = next_run(task.schedule, self._clock(), task.zone)
            self._finish(entry, task.run())
        except BaseException as error:
            self._finish(entry, False, error)

    def _finish(self, entry: _Entry, done: bool, error: BaseException | None = None) -> None:
        task = entry.task
        with self._lock:
            entry.thread = None
            if error and entry.scheduled:
                self._health.blame(task.failure, task.name, f"{task.name} did not complete", error)
            if done:
                entry.owed, entry.attempts = False, 0
                self._health.clear(task.failure, task.name)
            else:
                entry.retry = self._clock() + _RETRIES[min(entry.attempts, len(_RETRIES) - 1)]
                entry.attempts += 1


class ClockWatch:
    """Notices when the wall clock is set."""

    def __init__(self, clock: Clock, steady: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._steady = clock, steady
        self._offset = self._read()
        self._doubted_until = 0.0

    def step(self) -> float:
        """Return the seconds that the clock has jumped since the last call, as after a suspend."""
        before, self._offset = self._offset, self._read()
        moved = self._offset - before
        if moved > _LEAP:
            self._doubted_until = self._steady() + _DOUBT
        return moved if abs(moved) > _NOISE else 0.0

    def is_trusted(self) -> bool:
        """Whether the clock can be trusted for deleting old data.

        It cannot for an hour after a leap ahead, when everything may look old enough to delete.
        """
        return self._steady() >= self._doubted_until and self._read() - self._offset <= _LEAP

    def _read(self) -> float:
        return self._clock().timestamp() - self._steady()
