"""robots.txt, by RFC 9309.

Written here because no library that was tried both follows the RFC and names the deciding line.
"""

import codecs
import hashlib
import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

MAX_BYTES = 1024 * 1024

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
        """Whether the rule fits a path.

        Each piece is taken at its first place, so there is nothing to backtrack over.
        """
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
    directives: str = ""  # the file less all else, each directive still on its line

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
    raw = data[:MAX_BYTES].removeprefix(codecs.BOM_UTF8).splitlines()
    if len(data) > MAX_BYTES:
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
