"""Try a job's cases against the real world, a few at a time."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from threading import Event
from typing import Self, TypeVar

from dejarun.canary.cases import ProbeCase, tls_files
from dejarun.canary.findings import CaseAborted
from dejarun.canary.fetch import Fetcher, Visit
from dejarun.canary.robots import parse_robots
from dejarun.canary.robots import RobotsCache, interrupted
from dejarun.canary.login import Login
from dejarun.canary.mcp import ask_server
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import Sample, Sent, read_data, read_text
from dejarun.canary.signals import usage_signals, warnings
from dejarun.canary.tool import ask_worker, read_sample
from dejarun.config import Deployment, Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.net.connections import Deadline
from dejarun.workers.interface import OpenWorkers

T = TypeVar("T")


class Prober:
    """Takes samples of one job's cases."""

    def __init__(
        self,
        deployment: Deployment,
        job: Job[CanaryJob],
        workers: OpenWorkers,
        cache: RobotsCache,
        now: datetime,
        stopping: Event,
    ) -> None:
        self._spec = spec = job.spec
        self._deployment, self._workers = deployment, workers
        self._now = now.timestamp()
        self._stopping = stopping
        self.fetcher = Fetcher(
            spec.user_agent,
            cache,
            self._now,
            stopping.wait,
            per_host=spec.per_host,
            tls=tls_files(spec),
        )
        self._login = Login(job, self.fetcher)

    def log_in(self) -> None:
        """Runs the job's login. Raises CaseAborted, with a finding that is redacted."""
        try:
            self._login.run()
        except CaseAborted as stop:
            raise CaseAborted(self.redactor().finding(stop.finding), stop.status) from None

    def redactor(self) -> CaseRedactor:
        """A redactor that knows this run's credentials, and belongs to no case."""
        redactor = CaseRedactor(None, self._deployment)
        redactor.learn_sent(Sample(sent=self._session()))
        return redactor

    def _session(self) -> list[Sent]:
        """The credentials of this run, which any answer may echo."""
        cookies, captured = self.fetcher.cookies.seen, self._login.captured
        held = Sent("", [("cookie", each) for each in set(cookies[:])], None, [*captured.values()])
        return [*self._login.sent, held] if cookies or self._login.sent else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.fetcher.close()

    def each(self, cases: list[ProbeCase], work: Callable[[ProbeCase], T]) -> list[T]:
        """Gives results in the cases' order. A slow host holds up no other's cases."""
        queues: defaultdict[str, deque[ProbeCase]] = defaultdict(deque)
        for case in cases:
            if case.spec.url is not None:
                queues[_host(case)].append(case)
        done: dict[int, T] = {}

        def drain(queue: deque[ProbeCase]) -> None:
            while True:
                try:
                    case = queue.popleft()
                except IndexError:
                    return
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

    def sample(self, case: ProbeCase, as_xml: bool = True) -> Sample:
        captured, policy = self._login.captured, self.fetcher.robots_policy
        visit = Visit(Deadline(case.spec.timeout.total_seconds()), case.spec.robots)
        try:
            if self._stopping.is_set():
                raise interrupted()
            if case.spec.tool:
                visit.sample = ask_worker(case, self._workers, policy, self._now, captured)
                read_sample(case, visit.sample, as_xml)
            elif case.spec.mcp:
                root = self._deployment.root
                visit.sample = ask_server(case, self._workers, self.fetcher, captured, root)
            else:
                self._fetch(case, visit, as_xml)
        except CaseAborted as aborted:
            visit.sample.answer, visit.sample.aborted = None, aborted.verdict
        self._note_terms(case, visit.sample)
        visit.sample.sent += self._session()
        return visit.sample

    def _fetch(self, case: ProbeCase, visit: Visit, as_xml: bool) -> None:
        spec, sample = case.spec, visit.sample
        request = case.http_request(self.fetcher.headers, self._login.captured)
        response = self.fetcher.fetch(request, visit)
        # An error is read as data whatever the case compares, for the service's own words.
        if spec.compare == "text" and (response.status or 0) < 400:
            sample.answer = read_text(response, spec, as_xml)
        else:
            sample.answer = read_data(response, as_xml)
        sample.seconds = sum(hop.seconds for hop in sample.responses)

    def _note_terms(self, case: ProbeCase, sample: Sample) -> None:
        files = [parse_robots(x.encode(), self._spec.user_agent) for x in sample.robots.values()]
        if case.spec.robots and not case.spec.mcp:
            sample.robots_digests = sorted({robots.digest for robots in files if robots.digest})
        signals = {signal for robots in files for signal in robots.signals}
        for response in sample.responses:
            sample.warnings += warnings(response, self._now)
            with suppress(CaseAborted):  # a page past the limits is reported as such
                signals.update(usage_signals(response))
        sample.signals = sorted(signals)


def _host(case: ProbeCase) -> str:
    try:
        return case.url.host
    except CaseAborted:
        return ""
