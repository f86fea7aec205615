"""Fetch a URL politely: robots.txt first, each redirect judged, few requests to a host at once."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from dejarun.canary.findings import Stopped, breaking
from dejarun.canary.http import robots
from dejarun.canary.http.client import Reply, Wire, timed_out
from dejarun.canary.http.redirects import MAX_REDIRECTS, STATUSES, Ask, follow, host_of
from dejarun.canary.http.robots_policy import Manners, Memory, Wait
from dejarun.canary.http.sockets import Deadline
from dejarun.canary.response import body


@dataclass(slots=True)
class Visit:
    """What one case met on its way, kept even if it is stopped."""

    deadline: Deadline
    obeys_robots: bool
    replies: list[Reply]
    robots: list[robots.Robots]


class Fetcher:
    def __init__(
        self,
        user_agent: str,
        memory: Memory,
        now: float,
        wait: Wait,
        *,
        per_host: int = 1,
        ca: Path | str | None = None,
    ) -> None:
        self.manners = Manners(user_agent, self._download_robots, memory, now, wait)
        self.headers = {
            "user-agent": user_agent,
            "accept": "*/*",
            "accept-encoding": "gzip, deflate",
        }
        self._wire = Wire(ca)
        self._per_host = per_host
        self._slots: dict[str, threading.Semaphore] = {}

    def close(self) -> None:
        self._wire.close()

    def fetch(self, ask: Ask, visit: Visit) -> Reply:
        """Raises Stopped."""

        def send(ask: Ask) -> Reply:
            self.admit(ask.url, visit)
            visit.replies.append(self._send(ask, visit.deadline, body.MAX_BYTES))
            return visit.replies[-1]

        reply = self._follow(ask, visit.deadline, send)
        if len(reply.body) > body.MAX_BYTES:
            raise body.too_large()
        return reply

    def admit(self, url: httpx.URL, visit: Visit) -> None:
        if visit.obeys_robots:
            visit.robots.append(self.manners.admit(url, visit.deadline))

    def resolve(self, host: str, deadline: Deadline) -> list[str]:
        try:
            return self._wire.network.resolve(host, deadline)
        except TimeoutError:
            raise timed_out(f"looking up {host}", deadline.seconds) from None

    def _download_robots(self, url: httpx.URL, deadline: Deadline) -> Reply:
        send = partial(self._send, deadline=deadline, limit=robots.MAX_BYTES)
        return self._follow(Ask("GET", url, self.headers), deadline, send)

    def _follow(self, ask: Ask, deadline: Deadline, send: Callable[[Ask], Reply]) -> Reply:
        for _ in range(MAX_REDIRECTS + 1):
            reply = send(ask)
            if reply.status not in STATUSES or "location" not in reply.headers:
                return reply
            resolve = partial(self.resolve, deadline=deadline)
            ask = follow(ask, reply.status, reply.headers["location"], resolve)
        message = f"{host_of(reply.url)} redirected more than {MAX_REDIRECTS} times"
        raise Stopped(breaking("too_many_redirects", message, "Give the final address as the url."))

    def _send(self, ask: Ask, deadline: Deadline, limit: int) -> Reply:
        host, started = ask.url.host, time.monotonic()
        if host not in self._slots:
            self._slots.setdefault(host, threading.Semaphore(self._per_host))
        with self._slots[host]:
            deadline.extend(time.monotonic() - started)
            return self._wire.send(ask, deadline, limit)
