"""Bindings: which raw values in a replay are the ones that the trace's stand-ins replaced.

A raw value may take the place of a stand-in only if the recorded agent sent that value before
anyone gave it to it. Otherwise an address that the code made up would pass for the customer's.
"""

import json
import re
from functools import cached_property
from typing import Any

import msgspec

from dejarun.boundary.core.settings import settings
from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_as_recorded, rules_from
from dejarun.redaction.stand_ins import StandIn, stand_ins_in
from dejarun.trace.events import Trace

_to_json = msgspec.json.Encoder().encode
_UNMARKED = re.compile(r'[^\s"\\]{4,}')


class Bindings:
    """One replay's raw values, each paired with the stand-in whose place it takes."""

    def __init__(self, trace: Trace, redact: dict[str, Any] | None = None) -> None:
        self._trace, self._redact = trace, redact
        self._raw: dict[StandIn, str] = {}
        self._given: list[bytes] = []
        self._taken: set[StandIn] = set()
        self._sent_first: dict[bool, set[StandIn]] = {}

    @cached_property
    def redactor(self) -> Redactor:
        """Numbers new secrets after the trace's own, and gives bound ones their stand-in."""
        redactor = Redactor(rules_from(self._trace.header.redaction, settings.redact, self._redact))
        redactor.reserve(self._trace.data)
        redactor.has_older_text = redactor.rules.describe() != self._trace.header.redaction
        return redactor

    @cached_property
    def as_recorded(self) -> Redactor:
        """Under the trace's own rules: for comparing with it, never for what is stored or shown."""
        today = self.redactor
        rules = rules_as_recorded(self._trace.header.redaction, today.rules)
        return today if rules is today.rules else today.under(rules)

    @cached_property
    def _recorded(self) -> set[StandIn]:
        return set(stand_ins_in(self._trace.data))

    def holds_stand_in(self, data: bytes) -> bool:
        held = set(stand_ins_in(data))
        return bool(held and held & {*self._recorded, *self.redactor.adopted.values()})

    def saw(self, data: bytes) -> None:
        """The agent has these stand-ins as they are, so no raw value may claim them."""
        if stand_ins.may_hold(data):
            self._given.append(data)

    def unify(self, recorded: bytes, redacted: bytes, *, nested: bool = False) -> bool:
        """Whether the two are equal once raw values are bound. If so, they are bound."""
        if recorded == redacted:
            return True
        if not stand_ins.may_hold(recorded):
            return False
        pairs = self._pair_up(recorded.decode(), redacted.decode(), self._free(nested))
        if pairs is None or len({raw.lower() for raw in pairs.values()}) < len(pairs):
            return False
        for stand_in, raw in pairs.items():
            self._taken.add(stand_in)
            if raw != str(stand_in):
                self._raw[stand_in] = raw
                for redactor in {self.redactor, self.as_recorded}:
                    redactor.assign(raw, stand_in)
        return True

    def _pair_up(self, recorded: str, live: str, free: set[StandIn]) -> dict[StandIn, str] | None:
        pairs: dict[StandIn, str] = {}
        done = at = 0
        for match in stand_ins.IN_TEXT.finditer(recorded):
            if not live.startswith(recorded[done : match.start()], at):
                return None
            at, done = at + match.start() - done, match.end()
            wanted = stand_ins.from_match(match)
            raw, at = self._value_at(live, at, wanted, recorded[done : done + 16])
            if raw is None or pairs.setdefault(wanted, raw) != raw:
                return None
            if raw != str(wanted) and wanted not in free:
                return None
        return pairs if recorded[done:] == live[at:] else None

    def _value_at(self, live: str, at: int, wanted: StandIn, then: str) -> tuple[str | None, int]:
        if match := stand_ins.IN_TEXT.match(live, at):
            found = stand_ins.from_match(match)
            if found == wanted:
                return str(wanted), match.end()
            is_new = found.kind == wanted.kind and found not in self._recorded
            return self.redactor.raw(found) if is_new else None, match.end()
        # A password in plain text has no form; the recording knew it from where it stood later.
        end = live.find(then.partition("redacted")[0][:8] or '"', at + 1)
        if (
            wanted.kind in ("secret", "number", "date")
            and end > 0
            and _UNMARKED.fullmatch(live, at, end)
        ):
            return live[at:end], end
        return None, at

    def _free(self, nested: bool) -> set[StandIn]:
        while self._given:
            self._taken.update(stand_ins_in(self._given.pop()))
        if nested not in self._sent_first:
            self._sent_first[nested] = _sent_first(self._trace, nested)
        return self._sent_first[nested] - self._taken

    def restore(self, tree: Any) -> Any:
        return self._restore(tree) if self._raw else tree

    def _restore(self, tree: Any) -> Any:
        if isinstance(tree, dict):
            return {self._restore(key): self._restore(item) for key, item in tree.items()}
        if isinstance(tree, list):
            return [self._restore(item) for item in tree]
        if type(tree) is int and tree > 10**13:
            text = self._restore(str(tree))
            return int(text) if text.isdigit() else tree
        if not isinstance(tree, str):
            return tree
        in_json = tree.startswith(("{", "[", "data:", "event:"))
        return stand_ins.IN_TEXT.sub(lambda match: self._raw_text(match, in_json), tree)

    def _raw_text(self, match: re.Match[str], in_json: bool) -> str:
        raw = self._raw.get(stand_ins.from_match(match))
        if raw is None:
            return match[0]
        if match.lastgroup == "email" and "@" not in match[0]:
            sign = match.string[match.end("email") : match.end() - len("redacted.example")]
            return (raw.replace("+", "%2B") if "%" in sign else raw).replace("@", sign)
        if match.lastgroup == "card":
            digits, gap = re.sub(r"\D", "", raw), match[0][4].strip("0")
            return raw if gap and gap in raw else gap.join(re.findall(r"\d{1,4}", digits))
        return json.dumps(raw, ensure_ascii=False)[1:-1] if in_json else raw


def _sent_first(trace: Trace, nested: bool) -> set[StandIn]:
    """The stand-ins whose first appearance is in something that the agent sent."""
    moments: list[tuple[int, bool, Any]] = [(0, False, trace.input)]
    for call in trace.calls:
        if nested or not call.parent:
            moments.append((call.n, False, [call.args, call.request]))
            answer = [call.result, call.error, call.sets, call.returned]
            moments.append((max(call.n, call.until), True, answer))
    moments.append((2**62, False, trace.end))
    received: dict[StandIn, bool] = {}
    for _, incoming, content in sorted(moments, key=lambda moment: moment[:2]):
        for stand_in in stand_ins_in(_to_json(content)):
            received.setdefault(stand_in, incoming)
    return {stand_in for stand_in, incoming in received.items() if not incoming}
