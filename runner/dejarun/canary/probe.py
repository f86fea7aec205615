"""Try a job's cases against the real world, a few at a time."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from threading import Event
from typing import Self, TypeVar

from dejarun.canary.cases import Case
from dejarun.canary.findings import Stopped
from dejarun.canary.http.fetch import Fetcher, Visit
from dejarun.canary.http.redirects import host_of
from dejarun.canary.http.robots_policy import Memory, interrupted
from dejarun.canary.http.sockets import Deadline
from dejarun.canary.response.observation import Observation, read_page, read_reply
from dejarun.canary.response.signals import usage_signals, warnings
from dejarun.canary.tool.case import ask_worker, read_report
from dejarun.config import Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.workers.interface import OpenWorkers

T = TypeVar("T")


class Prober:
    def __init__(
        self,
        job: Job[CanaryJob],
        workers: OpenWorkers,
        memory: Memory,
        now: datetime,
        stopping: Event,
    ) -> None:
        self._spec = spec = job.spec
        self._workers = workers
        self._now = now.timestamp()
        self._stopping = stopping
        self.fetcher = Fetcher(
            spec.user_agent,
            memory,
            self._now,
            stopping.wait,
            per_host=spec.per_host,
            ca=spec.ca_file,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.fetcher.close()

    def each(self, cases: list[Case], work: Callable[[Case], T]) -> list[T]:
        """In the cases' order. Each host has its own lanes, so a slow one holds up no other."""
        queues: defaultdict[str, deque[Case]] = defaultdict(deque)
        for case in cases:
            if case.spec.url is not None:
                queues[_host(case)].append(case)
        done: dict[int, T] = {}

        def drain(queue: deque[Case]) -> None:
            while case := _next(queue):
                done[case.index] = work(case)

        turns = range(self._spec.per_host)
        lanes = [queue for turn in turns for queue in queues.values() if turn < len(queue)]
        with ThreadPoolExecutor(self._spec.concurrency, "dejarun-canary") as pool:
            try:
                list(pool.map(drain, lanes))
            except KeyboardInterrupt:
                self._stopping.set()
                raise
        # Nobody knows a tool's hosts in advance, so tools go one at a time.
        drain(deque(case for case in cases if case.spec.url is None))
        return [done[case.index] for case in cases]

    def observe(self, case: Case) -> Observation:
        seen = Observation()
        visit = Visit(Deadline(case.spec.timeout.total_seconds()), case.spec.robots, [], [])
        try:
            if self._stopping.is_set():
                raise interrupted()
            if case.spec.tool:
                report = ask_worker(case, self._workers, self.fetcher.manners, self._now)
                read_report(case, report, visit, seen)
            else:
                self._fetch(case, visit, seen)
        except Stopped as stop:
            seen.stop = stop
        self._note_terms(visit, seen)
        return seen

    def _fetch(self, case: Case, visit: Visit, seen: Observation) -> None:
        reply = self.fetcher.fetch(case.ask(self.fetcher.headers), visit)
        is_text = case.spec.compare == "text"
        seen.answer = read_page(reply, case.spec) if is_text else read_reply(reply)
        if host_of(reply.url) != host_of(case.url):
            seen.answer.redirected_to = host_of(reply.url)
        seen.seconds = sum(hop.seconds for hop in visit.replies)

    def _note_terms(self, visit: Visit, seen: Observation) -> None:
        if visit.obeys_robots:
            seen.robots = sorted({robots.digest for robots in visit.robots if robots.digest})
        signals = {signal for robots in visit.robots for signal in robots.signals}
        for reply in visit.replies:
            seen.warnings += warnings(reply, self._now)
            with suppress(Stopped):  # a page past the limits is reported as such
                signals.update(usage_signals(reply))
        seen.signals = sorted(signals)


def _next(queue: deque[Case]) -> Case | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _host(case: Case) -> str:
    try:
        return case.url.host
    except Stopped:
        return ""
