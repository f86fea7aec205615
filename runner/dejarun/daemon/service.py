"""The daemon's main loop: it starts up, follows the configuration, and drains at shutdown."""

import logging
import os
import resource
import shlex
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime, timedelta
from functools import wraps
from pathlib import Path
from socket import socket
from threading import Event, Thread

from starlette.types import ASGIApp

from dejarun.common.durations import format_duration
from dejarun.common.text import plural
from dejarun.config import Deployment
from dejarun.daemon import web
from dejarun.daemon.control import Leadership, Process
from dejarun.daemon.health import log
from dejarun.daemon.ingest import Ingest, source_tasks
from dejarun.daemon.monitoring import Distress, Heartbeat, Metrics, health_route
from dejarun.daemon.scheduler import ClockWatch, Scheduler
from dejarun.daemon.tasks import DeliveryThreads, RequestedRuns, Tasks
from dejarun.errors import ConfigError, StoreError
from dejarun.jobs import Runner
from dejarun.runtime.context import system_clock

# In seconds. The three stages of a drain fit in the 90 that systemd allows by default.
_TICK = 0.5
_CONTEND = 1
_PROBE = 10
_TO_FINISH, _TO_WIND_DOWN, _TO_DELIVER = 30, 30, 15

_SKEW = timedelta(minutes=1)  # the clock skew allowed between hosts that share a database
_OPEN_FILES = 8192

Ready = Callable[[str], object] | None


def run(config_path: Path | None, stop: Event, ready: Ready, make_admin: bool) -> bool:
    _raise_file_limit()
    with (
        closing(Process(config_path)) as process,
        Runner(deployment := process.deployment) as runner,
        closing(Leadership(runner.store)) as leadership,
    ):
        if not (leadership.is_ours() or runner.store.shared):  # on PostgreSQL it stands by
            held = "this database" if deployment.settings.database else deployment.settings.state
            raise ConfigError(
                f"Another dejarun daemon is already running on {held}. Stop it first."
            )
        with web.bind(deployment) as bound:
            return _Service(process, runner, leadership, make_admin).run(bound, stop, ready)


def _raise_file_limit() -> None:
    """Raise the limit on open files. The usual 1,024 is too few for 64 jobs of many hosts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Service:
    def __init__(
        self, process: Process, runner: Runner, leadership: Leadership, make_admin: bool
    ) -> None:
        self._process, self._runner, self._health = process, runner, process.health
        self._tokens = web.Tokens(self._deployment, make_admin=make_admin)
        self._url, self._link = "", ""
        self._leadership, self._leading = leadership, leadership.is_ours()
        self._clock_watch = watch = ClockWatch(system_clock)
        self._set_back_to: datetime | None = None  # until the store has been rewound
        self._tasks = Tasks(
            runner, self._health, system_clock, leadership.confirm, watch.is_trusted
        )
        self._ingest = Ingest(self._deployment, self._health)
        self._requested = RequestedRuns(self._tasks.run)
        self._scheduler = Scheduler(self._health, system_clock)
        self._delivery = DeliveryThreads(runner, self._health, system_clock)
        self._closing = Event()

    def run(self, bound: socket, stop: Event, ready: Ready) -> bool:
        url = self._url = web.address(bound)
        self._offer_link()
        with web.serving(self._app(), bound):
            try:
                self._start(url)
                if ready:
                    ready(url)
                while not (self._process.stops or stop.wait(_TICK)):
                    self._tick()
            finally:
                drained = self._drain()
        log("stopped", "Stopped.")
        return drained

    def _deployment(self) -> Deployment:
        return self._process.deployment

    def _app(self) -> ASGIApp:
        store, health = self._runner.store, self._health
        return web.create_app(
            self._deployment,
            store,
            tokens=self._tokens,
            runs=self._requested,
            problems=lambda: [problem.message for problem in health.problems()],
            routes=[Metrics(self._deployment, store, health, self._scheduler, self._tasks).route()],
            public=[health_route(health, lambda: self._leading), *self._ingest.routes()],
        )

    def _start(self, url: str) -> None:
        log("started", f"Serving {url} with {self._scheduled()}.", url=url, pid=os.getpid())
        if self._runner.store.shared:
            self._log_role()
            self._keep_doing(self._contend, _CONTEND)
        self._follow()
        heartbeat = Heartbeat(
            lambda: self._deployment().settings.heartbeat,
            lambda: bool(self._tasks.runs()),
            self._health,
            system_clock,
        )
        self._keep_doing(self._as_leader(self._delivery.dispatch), _TICK)
        self._keep_doing(self._as_leader(heartbeat.beat), _TICK)
        self._keep_doing(self._ingest.write_due, _TICK)
        self._keep_doing(self._probe, _PROBE)
        self._keep_doing(self._rewind_store, _TICK)
        self._keep_doing(Distress(self._runner, self._health, system_clock).watch, _TICK)

    def _keep_doing(self, duty: Callable[[], None], seconds: float) -> None:
        """Repeat a duty on a thread of its own, so that a slow one holds up no other."""

        def loop() -> None:
            while not self._closing.is_set():
                duty()
                self._closing.wait(seconds)

        Thread(target=loop, name=f"dejarun {duty.__qualname__}", daemon=True).start()

    def _offer_link(self) -> None:
        """Publish the sign-in link. It holds a token, so it is printed only to a terminal."""
        link = self._tokens.publish_link(self._url) or ""
        self._process.secrets.add(self._tokens.reader, self._tokens.admin)
        if link and link != self._link:
            if terminal := next((out for out in (sys.stdout, sys.stderr) if out.isatty()), None):
                print(f"To sign in, open {link}", file=terminal, flush=True)
            else:
                command = ["dejarun", "--config", str(self._deployment().file), "serve", "--link"]
                log("sign_in", f"For a link that signs in, run: {shlex.join(command)}")
        self._link = link

    def _tick(self) -> None:
        """One turn of the main loop.

        It touches neither the database nor the network, so that a signal is always heard.
        """
        idle = not self._scheduler.running()  # first, so that the tick forgets all that has ended
        if step := self._clock_watch.step():
            self._follow_clock(step)
        self._scheduler.tick()
        if (ours := self._leadership.is_ours()) != self._leading and (idle or not ours):
            self._change_role(ours)
        if self._process.must_reload():
            self._process.reload(self._adopt)

    def _follow_clock(self, step: float) -> None:
        way, length = "ahead" if step > 0 else "back", format_duration(timedelta(seconds=abs(step)))
        message = f"The clock went {length} {way}."
        log("clock_stepped", message, logging.WARNING, seconds=round(step))
        if step < 0:
            self._runner.reconfigure(self._deployment())  # the sender's retry times must follow too
            self._set_back_to = system_clock()
        self._scheduler.follow_clock(went_back=step < 0)

    def _rewind_store(self) -> None:
        # Rewind to when the clock was set, or future-dated runs would look newer than later ones.
        if moment := self._set_back_to:
            with suppress(StoreError):  # the probe reports that, and this is tried again
                self._runner.store.rewind(moment)
                self._set_back_to = None if self._set_back_to is moment else self._set_back_to

    def _contend(self) -> None:
        # Do not retake the lead while our old runs wind down, so that another daemon can.
        if not (self._leadership.confirm() or self._leading or self._scheduler.running()):
            self._leadership.seek()

    def _change_role(self, leading: bool) -> None:
        self._leading = leading
        if leading:
            self._tasks.stopping.clear()
        else:
            self._tasks.stopping.set()  # the next leader makes up for these runs
            for problem in self._health.problems():
                if problem.code in ("delivery_failed", "heartbeat_failed"):
                    self._health.clear(problem.code, problem.subject)
        self._log_role()
        self._schedule()

    def _log_role(self) -> None:
        if self._leading:
            log("leading", "This daemon is the leader, and runs the jobs.")
        else:
            log("standing_by", "This daemon is not the leader. It takes over when there is none.")

    def _as_leader(self, duty: Callable[[], None]) -> Callable[[], None]:
        return wraps(duty)(lambda: duty() if self._leading else None)

    def _adopt(self, deployment: Deployment, is_news: bool) -> None:
        if not is_news:
            return
        self._runner.reconfigure(deployment)
        self._process.deployment = deployment
        self._offer_link()
        self._follow()
        log("reloaded", f"Reloaded the configuration: {self._scheduled()}.")

    def _follow(self) -> None:
        deployment = self._deployment()
        for warning in deployment.warnings:
            log("config_warning", warning, logging.WARNING)
        if not deployment.receivers:
            remedy = f'Add a receiver under "alerts" in {deployment.file.name}.'
            log("config_warning", f"Nobody is sent alerts. {remedy}", logging.WARNING)
        if any(job.spec.schedule for job in deployment.jobs.values()):
            self._health.clear("nothing_scheduled")
        else:
            remedy = 'Add one to a job\'s file, such as "schedule: every 15m".'
            self._health.report("nothing_scheduled", "", f"No job has a schedule. {remedy}")
        if unset := [message for receiver in deployment.receivers for message in receiver.unset]:
            self._health.report("receiver_unset", "", f"Alerts cannot be sent. {' '.join(unset)}")
        else:
            self._health.clear("receiver_unset")
        self._schedule()

    def _schedule(self) -> None:
        deployment = self._deployment()
        tasks = [*self._tasks.of(deployment), *source_tasks(deployment, self._tasks.stopping)]
        self._scheduler.follow(tasks if self._leading else [], self._tasks.limits(deployment))

    def _scheduled(self) -> str:
        jobs = self._deployment().jobs.values()
        return plural(sum(bool(job.spec.schedule) for job in jobs), "scheduled job")

    def _probe(self) -> None:
        """Try a small write, to find a full disk before a job needs it."""
        store = self._runner.store
        with self._health.watching("database_failed", "Results cannot be stored"):
            last, now = store.note("", "daemon.alive"), system_clock()
            if last and datetime.fromisoformat(last) > now + _SKEW:  # set back while no daemon ran
                self._set_back_to = system_clock()
            store.set_note("", "daemon.alive", now.isoformat())
            if self._leading:
                self._runner.note_schedules()

    def _drain(self) -> bool:
        self._scheduler.close()
        self._requested.is_open = False

        def running() -> list[str]:
            return [*self._scheduler.running(), *self._requested.running()]

        if names := ", ".join(running()):
            log("draining", f"Waiting for {names} to end. Signal again to hurry.")
        self._process.wait_while(running, _TO_FINISH)
        self._tasks.stopping.set()
        self._requested.stopping.set()
        self._process.wait_while(running, _TO_WIND_DOWN)
        self._closing.set()
        last_round = Thread(target=self._as_leader(self._delivery.finish), daemon=True)
        last_round.start()
        self._process.wait_while(last_round.is_alive, _TO_DELIVER)
        self._delivery.stopping.set()
        for name in (left := running()):
            log("run_interrupted", f"{name} did not end in time.", logging.WARNING, job=name)
        return not left
