"""Log in, and try a job's cases against the real world, a few at a time."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event
from typing import Any, TypeVar
from urllib.parse import urlencode

from msgspec.structs import replace

from dejarun.canary.cases import Captured, ProbeCase, build_request, tls_files, url_at
from dejarun.canary.fetch import Fetcher, Visit, proxy_refusal
from dejarun.canary.findings import CaseAborted, Verdict, failure, interrupted
from dejarun.canary.mcp import ask_server
from dejarun.canary.page import check_selector, visible_lines
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import LiveResponse, Sample, Sent, read_data, read_result, read_text
from dejarun.canary.robots import RobotsState, parse_robots
from dejarun.canary.signals import failures_in, refusal, sign_in_page, usage_signals, warnings
from dejarun.canary.tool import ask_worker
from dejarun.common.paths import parse_path, select
from dejarun.config import Deployment, Job
from dejarun.config.specs.canary import CanaryJob, LoginRequest
from dejarun.net.client import Deadline
from dejarun.workers.interface import OpenWorkers

T = TypeVar("T")

_FORM = {"content-type": "application/x-www-form-urlencoded"}


class Prober:
    """Takes samples of one job's cases, with the connections and the login of one run."""

    def __init__(
        self,
        deployment: Deployment,
        job: Job[CanaryJob],
        workers: OpenWorkers,
        robots: RobotsState,
        stopping: Event,
    ) -> None:
        self.deployment, self._job, self._workers = deployment, job, workers
        self._now, self._stopping = robots.now, stopping
        self.fetcher = Fetcher(robots, tls_files(job.spec), stopping.wait, job.spec.per_host)
        self._captured = Captured()
        self._logins: list[Sent] = []

    def close(self) -> None:
        self.fetcher.close()

    def log_in(self) -> Verdict | None:
        """Send each step of the job's login, and say why it failed if it did."""
        for index, step in enumerate(self._job.spec.login):
            try:
                self._log_in(index, step)
            except CaseAborted as stop:
                place, why = self._job.place("login", index), stop.finding
                message = f"the login failed, so no case was tried ({place}): {why.message}"
                finding = replace(why, code="login_failed", message=message)
                return Verdict(self.redactor().finding(finding), stop.status)
        return None

    def _log_in(self, index: int, step: LoginRequest) -> None:
        job, captured, headers, body = self._job, self._captured, step.headers, step.body
        if step.form is not None:
            headers, body = _FORM | headers, urlencode(captured.in_value(step.form))
        url = url_at(job, captured.in_url(step.url.strip()), "login", index, "url")
        method = step.method or ("GET" if body is None else "POST")
        request = build_request(job, method, url, headers, body, captured)
        self._logins.append(Sent(str(url), list(request.headers.items()), request.body.decode()))
        obeys = any(case.robots for case in job.spec.cases) if step.robots is None else step.robots
        visit = Visit(Deadline(step.timeout.total_seconds()), obeys)
        answer = read_data(self.fetcher.fetch(request, visit))
        # Only the last step counts, as an earlier one may rightly lead to the password form.
        if step is job.spec.login[-1] and (step.form or step.body) and sign_in_page(answer):
            message = f"{answer.host} answered with the sign-in page again"
            raise failure("login_failed", message, "Check the credentials.")
        if finding := refusal(answer):
            raise CaseAborted(finding)
        for said in failures_in(answer.value).values():
            raise failure("login_failed", said, "Check the credentials.")
        for name, place in step.capture.items():
            found = _found_at(place, answer)
            if not (found and type(found[0]) in (str, int, float) and found[0] != ""):
                message = f'the answer has no text or number at {place}, for "{name}"'
                raise failure("login_failed", message, "Check the path and the credentials.")
            captured[name] = str(found[0])

    def redactor(self) -> CaseRedactor:
        """A redactor that knows this run's credentials, and belongs to no case."""
        redactor = CaseRedactor(None, self.deployment)
        redactor.learn_sent(self._session())
        return redactor

    def _session(self) -> list[Sent]:
        """The credentials of this run, which any answer may echo."""
        cookies = [("cookie", each) for each in set(self.fetcher.cookies.seen[:])]
        if not (cookies or self._logins):
            return []
        return [*self._logins, Sent("", cookies, None, [*self._captured.values()])]

    def each(self, cases: list[ProbeCase], work: Callable[[ProbeCase], T]) -> list[T]:
        """Run `work` on each case, and return the results in order. A slow host delays no other."""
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

        turns = range(self._job.spec.per_host)
        lanes = [queue for turn in turns for queue in queues.values() if turn < len(queue)]
        with ThreadPoolExecutor(self._job.spec.concurrency, "dejarun-canary") as pool:
            try:
                list(pool.map(drain, lanes))
            except KeyboardInterrupt:
                self._stopping.set()
                raise
        # Nobody knows a tool's hosts in advance, so tools go one at a time.
        drain(deque(case for case in cases if case.spec.url is None))
        return [done[case.index] for case in cases]

    def sample(self, case: ProbeCase, redactor: CaseRedactor, as_xml: bool = True) -> Sample:
        """Try a case once, and teach its redactor the credentials that were sent."""
        spec, captured, sample = case.spec, self._captured, Sample()
        try:
            if self._stopping.is_set():
                raise interrupted()
            if spec.tool:
                sample = ask_worker(case, self._workers, self.fetcher.robots, captured)
                _read_tool_sample(case, sample, as_xml)
            elif spec.mcp:
                root, cookies = self.deployment.root, self.fetcher.cookies
                sample = ask_server(case, self._workers, cookies, captured, root)
            else:
                visit = Visit(Deadline(spec.timeout.total_seconds()), spec.robots, sample)
                response = self.fetcher.fetch(case.http_request(captured), visit)
                # Parse an error as data even under `text`, to get the service's own message.
                if spec.compare == "text" and (response.status or 0) < 400:
                    sample.answer = read_text(response, spec, as_xml)
                else:
                    sample.answer = read_data(response, as_xml)
                sample.seconds = sum(hop.seconds for hop in sample.responses)
        except CaseAborted as aborted:
            sample.answer, sample.aborted = None, aborted.verdict
        self._note_terms(case, sample)
        redactor.learn_sent(sample.sent + self._session())
        return sample

    def _note_terms(self, case: ProbeCase, sample: Sample) -> None:
        """Add to the sample the terms of use that robots.txt and the responses declare."""
        user_agent = self._job.spec.user_agent
        files = [parse_robots(text.encode(), user_agent) for text in sample.robots.values()]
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


def _found_at(place: str, answer: LiveResponse) -> list[Any]:
    """The values at a JSON path, or in a page at a form field's name or a selector."""
    with suppress(ValueError):
        if not answer.is_html:
            return [value for _, value in select(answer.value, parse_path(place))]
        page = answer.page()
        for field in page.css("input[name]"):
            if field.attributes["name"] in (place, place.removeprefix("$.")):
                return [field.attributes.get("value")]
        check_selector(place)
        return visible_lines(page, place) or []
    return []


def _read_tool_sample(case: ProbeCase, sample: Sample, as_xml: bool) -> None:
    """Read the bodies and the result that a worker handed back. Raises CaseAborted."""
    for refused in filter(None, map(proxy_refusal, sample.responses)):
        sample.responses = []
        raise refused
    sample.responses = [read_data(response, as_xml) for response in sample.responses]
    if sample.answer:
        sample.answer = read_result(sample.answer.value, case.spec)
