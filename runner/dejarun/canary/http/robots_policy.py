"""What each origin's robots.txt asks, and keeping to it, for one run of a job."""

import hashlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import httpx
import msgspec

from dejarun.canary.findings import CaseAborted, Verdict, breaking, no_verdict
from dejarun.canary.http.client import HttpRequest
from dejarun.canary.http.robots import Robots, parse_robots
from dejarun.canary.response.reading import LiveResponse
from dejarun.net.client import host_of, origin_of
from dejarun.net.connections import Deadline

KEPT_FOR = 24 * 3600
LONGEST_DELAY = 120

Download = Callable[[HttpRequest, Deadline], LiveResponse]
Wait = Callable[[float], bool]  # true if the job is stopping


class RobotsCopy(msgspec.Struct):
    """A robots.txt as it was last fetched."""

    fetched: float
    directives: str


class RobotsFailure(msgspec.Struct):
    """Why a robots.txt could not be fetched."""

    verdict: Verdict
    patience: float  # how long robots.txt was given


class RobotsCache(msgspec.Struct):
    """What is known of each origin's robots.txt, by a hash of the origin, for a worker too."""

    copies: dict[str, RobotsCopy] = {}
    asked: dict[str, RobotsFailure | None] = {}  # in this run; None if its copy stands
    turns: dict[str, float] = {}  # seconds until Crawl-delay allows another request


def recall(note: Any, now: float) -> RobotsCache:
    """Reads the store's note. A copy that is too old, or not understood, is fetched again."""
    try:
        copies = msgspec.convert(note, dict[str, RobotsCopy])
    except msgspec.ValidationError:
        return RobotsCache()
    return RobotsCache({key: copy for key, copy in copies.items() if now - copy.fetched < KEPT_FOR})


class RobotsPolicy:
    """Fetches each robots.txt once, and holds requests to its rules and its Crawl-delay."""

    def __init__(
        self, user_agent: str, download: Download, cache: RobotsCache, now: float, wait: Wait
    ) -> None:
        self._user_agent = user_agent
        self._download = download
        self._now = now
        self._wait = wait
        self._parsed: dict[tuple[str, str | None], Robots] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._turns_lock = threading.Lock()
        self.resume(cache)

    def resume(self, cache: RobotsCache) -> None:
        self._copies, self._asked = cache.copies, cache.asked
        self._turns = {key: time.monotonic() + left for key, left in cache.turns.items()}

    def cache(self) -> RobotsCache:
        turns = {key: at - time.monotonic() for key, at in self._turns.items()}
        return RobotsCache(self._copies, self._asked, turns)

    def admit(self, url: httpx.URL, deadline: Deadline, site: str | None = None) -> Robots:
        """Returns when the URL may be fetched, or raises CaseAborted. `site` is a Host header."""
        origin = origin_of(url)
        robots = self._parsed.get((origin, site)) or self._robots(url, deadline, site)
        if line := robots.refusal(url.raw_path.decode()):
            message = (
                f"{origin}/robots.txt line {line.number} "
                f'("{line.written}") disallows {url.path} for {self._user_agent}'
            )
            remedy = (
                "It was not fetched, and your agent should stop too. "
                'For an API that you use under contract, set "robots: false".'
            )
            detail = f"+ {line.written}"
            raise CaseAborted(breaking("robots_disallowed", message, remedy, detail=detail))
        if robots.crawl_delay:
            self._take_turn(url, robots.crawl_delay, deadline)
        return robots

    def _robots(self, url: httpx.URL, deadline: Deadline, site: str | None) -> Robots:
        key, started = _key(url, site), time.monotonic()
        with self._locks[key]:
            deadline.extend(time.monotonic() - started)
            refusal = self._asked.get(key)
            if key not in self._asked or (refusal and _deserves_longer(refusal, deadline)):
                refusal = self._asked[key] = self._ask(url, key, deadline, site)
            if refusal:
                raise CaseAborted(*refusal.verdict)
            robots = parse_robots(self._copies[key].directives.encode(), self._user_agent)
            return self._parsed.setdefault((origin_of(url), site), robots)

    def _ask(
        self, url: httpx.URL, key: str, deadline: Deadline, site: str | None
    ) -> RobotsFailure | None:
        try:
            self._copies[key] = RobotsCopy(self._now, self._fetch(url, deadline, site))
        except CaseAborted as stop:
            if key not in self._copies:
                return RobotsFailure(stop.verdict, deadline.seconds)
        return None

    def _fetch(self, url: httpx.URL, deadline: Deadline, site: str | None) -> str:
        file, headers = httpx.URL(f"{origin_of(url)}/robots.txt"), {"host": site} if site else {}
        try:
            response = self._download(HttpRequest("GET", file, headers), deadline)
        except CaseAborted as stop:
            if stop.finding.code == "too_many_redirects":
                return ""  # the RFC lets this count as no file at all
            raise
        status = response.status or 0
        if status >= 500 or status == 429:
            raise _unavailable(url, f"answered {response.status}")
        if status >= 300:
            return ""
        if response.flaw:
            raise _unavailable(url, f"cannot be read ({response.flaw.message})")
        return parse_robots(response.body, self._user_agent).directives

    def _take_turn(self, url: httpx.URL, delay: float, deadline: Deadline) -> None:
        key = _key(url)
        with self._turns_lock:
            now = time.monotonic()
            turn = max(now, self._turns.get(key, now))
            if turn > now and delay > LONGEST_DELAY:
                message = f"{host_of(url)} asks for {delay:g} seconds between requests"
                remedy = "Give this host one case in each job, and space the jobs' schedules."
                raise no_verdict("inconclusive", "crawl_delay", message, remedy)
            self._turns[key] = turn + delay
        deadline.extend(turn - now)
        if turn > now and self._wait(turn - now):
            raise interrupted()


def interrupted() -> CaseAborted:
    return no_verdict("inconclusive", "interrupted", "the job was stopped before this case ran")


def _deserves_longer(refusal: RobotsFailure, deadline: Deadline) -> bool:
    return refusal.verdict.finding.code == "timeout" and deadline.seconds > refusal.patience


def _key(url: httpx.URL, site: str | None = None) -> str:
    return hashlib.sha256(f"{origin_of(url)}{site or ''}".encode()).hexdigest()[:16]


def _unavailable(url: httpx.URL, what: str) -> CaseAborted:
    message = f"{origin_of(url)}/robots.txt {what}, and no copy under 24 hours old is kept"
    remedy = 'Nothing was fetched. Wait, or for an API used under contract set "robots: false".'
    return no_verdict("inconclusive", "robots_unavailable", message, remedy)
