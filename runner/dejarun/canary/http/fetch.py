"""Fetch a URL politely: robots.txt first, each redirect judged, few requests to a host at once."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from dejarun.canary.findings import failure
from dejarun.canary.http import robots
from dejarun.canary.http.client import HttpClient
from dejarun.canary.http.failures import connection_failure, timed_out
from dejarun.canary.http.redirects import MAX_REDIRECTS, STATUSES, HttpRequest, follow
from dejarun.canary.http.robots_policy import RobotsCache, RobotsPolicy, Wait
from dejarun.canary.http.sockets import Deadline
from dejarun.canary.response import limits
from dejarun.canary.response.model import LiveResponse, Sample
from dejarun.canary.urls import host_of, origin_of


@dataclass(slots=True)
class Visit:
    """One try of a case: its deadline, and the sample that its requests add to."""

    deadline: Deadline
    obeys_robots: bool
    sample: Sample = field(default_factory=Sample)


class Fetcher:
    """Fetches URLs for one run of a job."""

    def __init__(
        self,
        user_agent: str,
        cache: RobotsCache,
        now: float,
        wait: Wait,
        *,
        per_host: int = 1,
        ca: Path | str | None = None,
    ) -> None:
        self.robots_policy = RobotsPolicy(user_agent, self._download_robots, cache, now, wait)
        self.headers = {
            "user-agent": user_agent,
            "accept": "*/*",
            "accept-encoding": "gzip, deflate",
        }
        self._client = HttpClient(ca)
        self.cookies = self._client.cookies
        self._per_host = per_host
        self._slots: dict[str, threading.Semaphore] = {}

    def close(self) -> None:
        self._client.close()

    def fetch(self, request: HttpRequest, visit: Visit) -> LiveResponse:
        """Raises CaseAborted."""

        def send(request: HttpRequest) -> LiveResponse:
            self.admit(request.url, visit)
            visit.sample.responses.append(self._send(request, visit.deadline, limits.MAX_BYTES))
            return visit.sample.responses[-1]

        response = self._follow(request, visit.deadline, send)
        if len(response.body) > limits.MAX_BYTES:
            raise limits.too_large()
        if response.host != host_of(request.url):
            response.redirected_to = response.host
        return response

    def admit(self, url: httpx.URL, visit: Visit) -> None:
        if visit.obeys_robots:
            rules = self.robots_policy.admit(url, visit.deadline)
            visit.sample.robots[origin_of(url)] = rules.directives

    def resolve(self, host: str, deadline: Deadline) -> list[str]:
        try:
            return self._client.network.resolve(host, deadline)
        except TimeoutError:
            raise timed_out(f"looking up {host}", deadline.seconds) from None
        except OSError as error:
            raise connection_failure(error, httpx.URL(host=host), False) from None

    def _download_robots(self, url: httpx.URL, deadline: Deadline) -> LiveResponse:
        send = partial(self._send, deadline=deadline, limit=robots.MAX_BYTES)
        return self._follow(HttpRequest("GET", url, self.headers), deadline, send)

    def _follow(
        self, request: HttpRequest, deadline: Deadline, send: Callable[[HttpRequest], LiveResponse]
    ) -> LiveResponse:
        for _ in range(MAX_REDIRECTS + 1):
            response = send(request)
            if response.status not in STATUSES or "location" not in response.headers:
                return response
            resolve = partial(self.resolve, deadline=deadline)
            request = follow(request, response.status or 0, response.headers["location"], resolve)
        message = f"{response.host} redirected more than {MAX_REDIRECTS} times"
        raise failure("too_many_redirects", message, "Give the final address as the url.")

    def _send(self, request: HttpRequest, deadline: Deadline, limit: int) -> LiveResponse:
        host, started = request.url.host, time.monotonic()
        if host not in self._slots:
            self._slots.setdefault(host, threading.Semaphore(self._per_host))
        with self._slots[host]:
            deadline.extend(time.monotonic() - started)
            return self._client.send(request, deadline, limit)
