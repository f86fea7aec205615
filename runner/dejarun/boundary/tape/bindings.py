"""Bindings: which raw values in a replay are the ones that the trace's stand-ins replaced.

A raw value may take the place of a stand-in only if the recorded agent sent that value before
anyone gave it to it. Otherwise an address that the code made up would pass for the customer's.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec

from dejarun.boundary.core.settings import settings
from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.redaction.stand_ins import IN_TEXT, SECRETS, StandIn, stand_ins_in
from dejarun.trace.events import Call, Trace
from dejarun.trace.upgrade import under_todays_rules, with_packed_bytes

_to_json = msgspec.json.Encoder().encode
# These patterns match, by kind, a raw value that the recording hid but no rule spots in a replay.
_UNMARKED = dict.fromkeys(SECRETS, r'[^\s"\\]{4,}') | {
    "name": r"[^\W\d_][\w'\u2019]+",
    "street": r'[^"\\,]{4,90}',
    "phone": r"\d{6,15}",
    "identity": r"[\w-]{4,30}",
}
_UNDER_A_NAME = re.compile(r"""(?:[:=] ?|["'])\Z""")  # after this, old rules hid any value
_REACHES = (1, 3, 8)  # windows of words around a stand-in; the nearest count in all three
_ANY_VALUE = r'(?:[^"\\]|\\[^"n])+'
_FIELD = re.compile(r"""\b(?!n[A-Z])([A-Za-z][\w-]*)\\*["']?[:=] ?\[?\\*["']?\Z""")


class Bindings:
    """The pairing of one replay's raw values with the stand-ins that they replace.

    `trace` is redacted again under today's rules. Values that only today's rules hide are bound
    from the start, so the agent still gets them and the run does not store them.
    """

    def __init__(self, trace: Trace, redact: dict[str, Any] | None = None) -> None:
        trace = with_packed_bytes(trace)
        self.trace, self._stored = trace, trace.data
        self._rules = rules_from(trace.header.redaction, settings.redact, redact)
        self._raw: dict[StandIn, str] = {}
        if self._rules.describe() != trace.header.redaction:
            self.trace = under_todays_rules(trace, self.redactor)
            self._raw = dict(self.redactor.upgraded)
        self._given: list[bytes] = []
        self._taken = set(self._raw)
        self._sent_first: dict[bool, set[StandIn]] = {}

    @cached_property
    def redactor(self) -> Redactor:
        """A redactor that gives bound values their stand-ins, and numbers new ones after them."""
        redactor = Redactor(self._rules)
        redactor.reserve(self._stored)
        return redactor

    @cached_property
    def _recorded(self) -> set[StandIn]:
        return set(stand_ins_in(self._stored))

    def holds_stand_in(self, data: bytes) -> bool:
        held = set(stand_ins_in(data))
        return bool(held and held & {*self._recorded, *self.redactor.adopted.values()})

    def saw(self, data: bytes) -> None:
        """Note the stand-ins that the agent sent unchanged, so that no raw value may claim them."""
        self._given.append(data)

    def advice(self, answered: Iterable[Call]) -> str | None:
        """Advise which fields to allow, in case a stand-in made the agent diverge."""
        given = [self.trace.input, *(call.result for call in answered if call.effect != "model")]
        text = _to_json(self.restore(msgspec.to_builtins(given))).decode()
        matches = (match for match in IN_TEXT.finditer(text) if match.lastgroup != "email")
        before = (
            _FIELD.search(text, max(0, match.start() - 60), match.start()) for match in matches
        )
        if not (fields := list(dict.fromkeys(field[1] for field in before if field))):
            return None
        return (
            "If the code is unchanged, redaction is the cause: the agent was given stand-ins. Keep "
            f'those that it decides by, from redact={{"allow": {json.dumps(fields[:12])}}}, '
            "and record again."
        )

    def unify(self, recorded: bytes, redacted: bytes, *, nested: bool = False) -> bool:
        """Bind raw values to make the two requests equal, and return whether that was possible."""
        if recorded == redacted:
            return True
        if not stand_ins.may_hold(recorded):
            return False
        texts, free = (recorded.decode(), redacted.decode()), self._free(nested)
        pairs = self._pair_up(*texts, free)
        if pairs is None and self.redactor.raws:
            # The rules that made the trace may have hidden more or less of a value than today's.
            before, now = (IN_TEXT.sub(self._as_it_was, text) for text in texts)
            pairs = self._pair_up(before, now, free)
        if pairs is None or len({raw.lower() for raw in pairs.values()}) < len(pairs):
            return False
        for stand_in, raw in pairs.items():
            self._taken.add(stand_in)
            if raw != str(stand_in):
                self._raw[stand_in] = raw
                self.redactor.assign(raw, stand_in)
        return True

    def pair_by_context(self, recorded: bytes, redacted: bytes) -> None:
        """Bind the raw values of an edited request, so that each keeps its recorded stand-in.

        The old values are not known, so each stand-in goes to the new value that has the most
        similar words around it. `unify` allows only what a replay would.
        """
        old, new = _surroundings(recorded), _surroundings(redacted)
        lost, added = [was for was in old if was not in new], [now for now in new if now not in old]
        candidates = [(was, now) for was in lost for now in added if was.kind == now.kind]
        # Pairs that fit equally well stay in the order of the text.
        candidates.sort(key=lambda pair: -_likeness(old[pair[0]], new[pair[1]]))
        paired: set[StandIn] = set()
        for was, now in candidates:
            if paired.isdisjoint((was, now)) and self.unify(str(was).encode(), str(now).encode()):
                paired |= {was, now}

    def _as_it_was(self, match: re.Match[str]) -> str:
        stand_in = stand_ins.from_match(match)
        raw = self.redactor.raws.get(stand_in)
        is_new = raw and stand_in not in self._recorded and stand_in.kind in SECRETS
        return stand_ins.restored(match, _escaped(raw or "")) if is_new else match[0]

    def _pair_up(self, recorded: str, live: str, free: set[StandIn]) -> dict[StandIn, str] | None:
        pairs: dict[StandIn, str] = {}
        done = at = 0
        matches = IN_TEXT.finditer(recorded)
        match = next(matches, None)
        while match:
            if not live.startswith(recorded[done : match.start()], at):
                return None
            at, done = at + match.start() - done, match.end()
            wanted, following = stand_ins.from_match(match), next(matches, None)
            then = recorded[done : following.start() if following else None]
            raw, at = self._value_at(live, at, match, then[:64] or '"')
            if raw is None or pairs.setdefault(wanted, raw).lower() != raw.lower():
                return None
            if raw != str(wanted) and wanted not in free:
                return None
            match = following
        return pairs if recorded[done:] == live[at:] else None

    def _value_at(
        self, live: str, at: int, recorded: re.Match[str], then: str
    ) -> tuple[str | None, int]:
        """Read the live value at a recorded stand-in's place. Return it, or None, and its end."""
        wanted = stand_ins.from_match(recorded)
        if match := IN_TEXT.match(live, at):
            found = stand_ins.from_match(match)
            if found == wanted:
                is_alike = match[0] == recorded[0] or wanted.kind in ("email", "card")
                return str(wanted) if is_alike else None, match.end()
            # Earlier rules gave phone numbers and the like a plain secret's stand-in.
            fits = found.kind == wanted.kind or (wanted.kind in SECRETS and found.kind != "email")
            raw = self.redactor.raws.get(found) if fits and found not in self._recorded else None
            return str(wanted) if raw and raw == self._raw.get(wanted) else raw, match.end()
        if wanted in self._raw:
            bound = stand_ins.restored(recorded, _escaped(self._raw[wanted]))
            return str(wanted) if live.startswith(bound, at) else None, at + len(bound)
        end, form = live.find(then, at + 1), _UNMARKED.get(wanted.kind)
        if wanted.kind in SECRETS and _UNDER_A_NAME.search(live, max(0, at - 2), at):
            form = _ANY_VALUE
        if form and end > 0 and re.fullmatch(form, value := live[at:end]):
            return None if IN_TEXT.search(value) else json.loads(f'"{value}"'), end
        return None, at

    def _free(self, nested: bool) -> set[StandIn]:
        """The stand-ins that a raw value may still claim."""
        while self._given:
            self._taken.update(stand_ins_in(self._given.pop()))
        if nested not in self._sent_first:
            first = _sent_first(self.trace, nested)
            # Where earlier rules hid part of a secret, today's rules hide that part's stand-in too.
            inside = " ".join(self.redactor.upgraded.get(each, "") for each in first)
            self._sent_first[nested] = first.union(stand_ins_in(inside.encode()))
        return self._sent_first[nested] - self._taken

    def restore(self, tree: Any) -> Any:
        return self._restore(tree) if self._raw else tree

    def _restore(self, tree: Any) -> Any:
        if isinstance(tree, dict):
            return {self._restore(key): self._restore(item) for key, item in tree.items()}
        if isinstance(tree, list):
            return [self._restore(item) for item in tree]
        if type(tree) is int and tree > 10**8:
            text = self._restore(str(tree))
            return int(text) if text.isdigit() else tree
        if not isinstance(tree, str):
            return tree
        in_json = tree.startswith(("{", "[", "data:", "event:"))
        return IN_TEXT.sub(lambda match: self._raw_text(match, in_json), tree)

    def _raw_text(self, match: re.Match[str], in_json: bool) -> str:
        raw = self._raw.get(stand_ins.from_match(match))
        if raw is None:
            return match[0]
        raw = self._restore(raw) if "redacted-" in raw else raw
        return stand_ins.restored(match, _escaped(raw) if in_json else raw)


def _surroundings(data: bytes) -> dict[StandIn, list[list[str]]]:
    words = list(re.finditer(rf"{stand_ins.PATTERN}|\w+", data.decode()))
    masked = ["" if word.lastgroup else word[0] for word in words]
    found: dict[StandIn, list[list[str]]] = {}
    for at, word in enumerate(words):
        if word.lastgroup:
            around = [masked[max(0, at - reach) : at + reach + 1] for reach in _REACHES]
            found.setdefault(stand_ins.from_match(word), around)
    return found


def _likeness(old: list[list[str]], new: list[list[str]]) -> float:
    from difflib import SequenceMatcher

    return sum(SequenceMatcher(None, *pair).ratio() for pair in zip(old, new, strict=True))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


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
