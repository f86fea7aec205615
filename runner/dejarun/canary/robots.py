"""A parser of robots.txt (RFC 9309), and the policy that obeys it during one run of a job.

No library that was tried both follows the RFC and names the deciding line, so this parser does.
"""

import codecs
import hashlib
import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx
import msgspec

from dejarun.canary.findings import CaseAborted, Verdict, breaking, interrupted, no_verdict
from dejarun.canary.response import LiveResponse
from dejarun.net.client import Deadline, host_of, origin_of

MAX_ROBOTS_BYTES = 1024 * 1024
KEPT_FOR = 24 * 3600
LONGEST_DELAY = 120

_RULES = ("allow", "disallow")
_SIGNALS = ("content-signal", "content-usage")
_KNOWN = ("user-agent", "crawl-delay", *_RULES, *_SIGNALS)
_PRODUCT = re.compile(r"[A-Za-z0-9_-]*")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")


class Line(NamedTuple):
    """One directive of a robots.txt."""

    number: int
    key: str
    value: str
    written: str


class Rule(NamedTuple):
    """An Allow or Disallow line, ready to match."""

    line: Line
    pieces: list[str]  # the text between its stars
    anchored: bool
    length: int

    @property
    def allows(self) -> bool:
        return self.line.key == "allow"

    def matches(self, target: str) -> bool:
        """Whether the rule fits a path. Each piece takes its first match, so nothing backtracks."""
        first, *rest = self.pieces
        if not target.startswith(first):
            return False
        position = len(first)
        if self.anchored and not rest:
            return position == len(target)
        last = rest.pop() if self.anchored else ""
        for piece in rest:
            position = target.find(piece, position)
            if position < 0:
                return False
            position += len(piece)
        return target.endswith(last, position)


@dataclass(frozen=True)
class Robots:
    """What one robots.txt asks of one agent."""

    rules: list[Rule] = field(default_factory=list)  # in order of precedence
    crawl_delay: float = 0.0
    signals: list[str] = field(default_factory=list)
    digest: str = ""  # a hash of every agent's directives, without comments and layout
    directives: str = ""  # only the directives, each on its original line number

    def refusal(self, target: str) -> Line | None:
        """The line that disallows a path and query, if one does."""
        if not self.rules or target == "/robots.txt":
            return None
        target = _normal(target)
        rule = next((rule for rule in self.rules if rule.matches(target)), None)
        return None if rule is None or rule.allows else rule.line


@lru_cache(maxsize=64)
def parse_robots(data: bytes, user_agent: str) -> Robots:
    lines = _lines(data)
    ours = _group(lines, _product(user_agent))
    rules = [_rule(line) for line in ours if line.key in _RULES and line.value]
    rules.sort(key=lambda rule: (-rule.length, not rule.allows))
    meaning = "\n".join(f"{line.key}:{line.value}" for line in lines)
    written = {line.number: line.written for line in lines}
    return Robots(
        rules=rules,
        crawl_delay=max((_seconds(x.value) for x in ours if x.key == "crawl-delay"), default=0),
        signals=[f"{x.key.title()}: {x.value}" for x in ours if x.key in _SIGNALS],
        digest=hashlib.sha256(meaning.encode()).hexdigest()[:12] if lines else "",
        directives="\n".join(written.get(n + 1, "") for n in range(max(written, default=0))),
    )


def _lines(data: bytes) -> list[Line]:
    raw = data[:MAX_ROBOTS_BYTES].removeprefix(codecs.BOM_UTF8).splitlines()
    if len(data) > MAX_ROBOTS_BYTES:
        raw.pop()  # half a rule could allow more than the whole one
    lines = []
    for number, content in enumerate(raw, 1):
        written = _text(content.partition(b"#")[0].strip())
        name, colon, value = written.partition(":")
        key = name.strip(" \t").lower()
        if colon and key in _KNOWN:
            lines.append(Line(number, key, value.strip(" \t"), written))
    return lines


def _text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "".join(chr(byte) if byte < 128 else f"%{byte:02X}" for byte in content)


def _group(lines: list[Line], product: str) -> list[Line]:
    """The lines of every group that names the product, else of those for `*`."""
    groups: dict[str, list[Line]] = {}
    preamble: list[Line] = []
    agents: set[str] = set()
    started = has_rules = False
    for line in lines:
        if line.key == "user-agent":
            if has_rules:
                agents, has_rules = set(), False
            started = True
            agent = "*" if line.value.split()[:1] == ["*"] else _product(line.value)
            if agent and agent in (product, "*"):
                agents.add(agent)
                groups.setdefault(agent, [])
            continue
        has_rules = has_rules or line.key in _RULES
        if not started and line.key in _SIGNALS:
            preamble.append(line)
        for agent in agents:
            groups[agent].append(line)
    return preamble + groups.get(product, groups.get("*", []))


def _product(user_agent: str) -> str:
    found = _PRODUCT.match(user_agent.strip())
    return found[0].lower() if found else ""


def _rule(line: Line) -> Rule:
    anchored = line.value.endswith("$")
    pieces = [_normal(piece) for piece in line.value.removesuffix("$").split("*")]
    return Rule(line, pieces, anchored, len("*".join(pieces)) + anchored)


def _normal(text: str) -> str:
    """Give a URL its one canonical spelling.

    A literal `*` or `$` is escaped, as a rule must write it.
    """
    quoted = quote(text, safe="%/?:@!&'()+,;=[]", errors="replace")
    return _ESCAPE.sub(_unescape, quoted)


def _unescape(escape: re.Match[str]) -> str:
    character = chr(int(escape[0][1:], 16))
    return character if _UNRESERVED.match(character) else escape[0].upper()


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    return seconds if math.isfinite(seconds) and seconds > 0 else 0.0


Download = Callable[[httpx.URL, str | None, Deadline], LiveResponse]  # the str is any Host header
Wait = Callable[[float], bool]  # true if the job is stopping


class RobotsCopy(msgspec.Struct):
    """A robots.txt as it was last fetched."""

    fetched: float
    directives: str


class RobotsFailure(msgspec.Struct):
    """Why a robots.txt could not be fetched."""

    verdict: Verdict
    patience: float  # the seconds allowed for the download


class RobotsState(msgspec.Struct):
    """What one run of a job knows of each robots.txt, by a hash of the origin.

    A tool's worker is sent it, and hands it back.
    """

    user_agent: str
    now: float
    copies: dict[str, RobotsCopy] = {}
    asked: dict[str, RobotsFailure | None] = {}  # this run's downloads; None if the copy is valid
    turns: dict[str, float] = {}  # when Crawl-delay allows another request, by the monotonic clock

    def recall(self, note: Any) -> None:
        """Load an earlier run's copies, except those that are too old or unreadable."""
        with suppress(msgspec.ValidationError):
            copies = msgspec.convert(note, dict[str, RobotsCopy]).items()
            self.copies = {key: copy for key, copy in copies if self.now - copy.fetched < KEPT_FOR}


class RobotsPolicy:
    """Fetches each robots.txt once, and makes requests obey its rules and its Crawl-delay."""

    def __init__(self, state: RobotsState, download: Download, wait: Wait) -> None:
        self.state, self._download, self._wait = state, download, wait
        self._parsed: dict[tuple[str, str | None], Robots] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._turns_lock = threading.Lock()

    def admit(self, url: httpx.URL, deadline: Deadline, site: str | None = None) -> Robots:
        """Wait until the URL may be fetched, or raise CaseAborted. `site` is a Host header."""
        origin = origin_of(url)
        robots = self._parsed.get((origin, site)) or self._robots(url, deadline, site)
        if line := robots.refusal(url.raw_path.decode()):
            message = (
                f"{origin}/robots.txt line {line.number} "
                f'("{line.written}") disallows {url.path} for {self.state.user_agent}'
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
        state, key, started = self.state, _key(url, site), time.monotonic()
        with self._locks[key]:
            deadline.extend(time.monotonic() - started)
            failed = state.asked.get(key)
            if key not in state.asked or (failed and _deserves_longer(failed, deadline)):
                try:
                    state.copies[key] = RobotsCopy(state.now, self._fetch(url, deadline, site))
                except CaseAborted as stop:
                    failed = RobotsFailure(stop.verdict, deadline.seconds)
                failed = state.asked[key] = None if key in state.copies else failed
            if failed:
                raise CaseAborted(*failed.verdict)
            robots = parse_robots(state.copies[key].directives.encode(), state.user_agent)
            return self._parsed.setdefault((origin_of(url), site), robots)

    def _fetch(self, url: httpx.URL, deadline: Deadline, site: str | None) -> str:
        try:
            response = self._download(httpx.URL(f"{origin_of(url)}/robots.txt"), site, deadline)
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
        return parse_robots(response.body, self.state.user_agent).directives

    def _take_turn(self, url: httpx.URL, delay: float, deadline: Deadline) -> None:
        key = _key(url)
        with self._turns_lock:
            now = time.monotonic()
            turn = max(now, self.state.turns.get(key, now))
            if turn > now and delay > LONGEST_DELAY:
                message = f"{host_of(url)} asks for {delay:g} seconds between requests"
                remedy = "Give this host one case in each job, and space the jobs' schedules."
                raise no_verdict("inconclusive", "crawl_delay", message, remedy)
            self.state.turns[key] = turn + delay
        deadline.extend(turn - now)
        if turn > now and self._wait(turn - now):
            raise interrupted()


def _deserves_longer(refusal: RobotsFailure, deadline: Deadline) -> bool:
    return refusal.verdict.finding.code == "timeout" and deadline.seconds > refusal.patience


def _key(url: httpx.URL, site: str | None = None) -> str:
    return hashlib.sha256(f"{origin_of(url)}{site or ''}".encode()).hexdigest()[:16]


def _unavailable(url: httpx.URL, what: str) -> CaseAborted:
    message = f"{origin_of(url)}/robots.txt {what}, and no copy under 24 hours old is kept"
    remedy = 'Nothing was fetched. Wait, or for an API used under contract set "robots: false".'
    return no_verdict("inconclusive", "robots_unavailable", message, remedy)
