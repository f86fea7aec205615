"""The refresh mode: a dry run of today's code on an old trace, which makes a new trace."""

import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from typing import Any

import msgspec

from dejarun.boundary.core.call import UNFINISHED, Decision, OpenCall
from dejarun.boundary.core.declarations import Tool
from dejarun.boundary.modes.fallbacks import Fallbacks
from dejarun.boundary.modes.trial import TrialMode
from dejarun.boundary.tape.pacing import pacer_for
from dejarun.redaction import stand_ins
from dejarun.trace.codec import values
from dejarun.trace.events import Call, Input, Trace

_WORD = re.compile(rf"{stand_ins.PATTERN}|\w+")
_CONTEXT = 8  # words on each side of a stand-in


class RefreshMode(TrialMode):
    """The mode of a refresh.

    Unlike a trial it takes a stale trace, and can keep the model's recorded answers.
    """

    def __init__(
        self,
        trace: Trace,
        *,
        keep_answers: bool,
        live_reads: bool,
        redact: dict[str, Any] | None = None,
        allow_hosted_tools: Iterable[str] = (),
        fallbacks: Fallbacks | None = None,
        fakes: Callable[[dict[str, Any], Input | None], Any] | None = None,
    ) -> None:
        super().__init__(
            trace,
            dry_run=True,
            max_misses=2**31 * live_reads,
            redact=redact,
            allow_hosted_tools=allow_hosted_tools,
            asks_model=not keep_answers,
            fallbacks=fallbacks,
            fakes=fakes,
        )
        self.outdated: set[str] = set()  # tools that were answered from an older schema's calls
        self.tape.pacer = pacer_for(self.trace)
        self._live_reads = live_reads

    def find_stale(self, *, final: bool = False) -> None:
        pass

    def is_stale(self, tool: Tool | None) -> bool:
        return False

    def _check_history(self, request: OpenCall) -> None:
        """Accept any history, since an edited example is a change to review like any other."""

    def _prefers_recording(self, call: OpenCall) -> bool:
        return True

    def on_block_end(self) -> None:
        self.wait_for_threads()

    def _model(self, call: OpenCall) -> Decision:
        if call.parent and call.parent.is_live:
            return super()._model(call)
        tape, within = self.tape, _within(call)
        recorded = tape.first_unused(tape.equal_calls(call, within))
        if recorded is None:
            alike = tape.equal_calls(call, within, any_prompt=True)
            recorded = tape.first_unused(alike) or tape.first_unused(tape.namesakes(call, within))
            if recorded:
                self._keep_stand_ins(recorded, call)
        if recorded:
            tape.use(recorded, with_inside=False)
        if self.run.may.ask_model:
            return super()._model(call)
        if recorded is None:
            message = f"the trace holds no answer for turn {call.turn}"
            self._stop("miss", "no_recorded_answer", message)
        return Decision("recorded", recorded)

    def _keep_stand_ins(self, recorded: Call, call: OpenCall) -> None:
        """Pair the stand-ins of an edited request with the recorded ones.

        An address in an edited prompt keeps its stand-in, which later calls and answers hold.

        The old value is not known, so each is paired with the new one that has the most similar
        words around it. `unify` allows only what a replay would.
        """
        before = values.canonical(recorded.args)
        if not stand_ins.may_hold(before):
            return
        after = values.canonical(msgspec.json.decode(self.bindings.redactor.json(call.args)))
        old, new = _surroundings(before), _surroundings(after)
        candidates = [
            (SequenceMatcher(None, old[was], new[now], autojunk=False).ratio(), was, now)
            for was in old.keys() - new.keys()
            for now in new.keys() - old.keys()
            if was.kind == now.kind
        ]
        paired: set[stand_ins.StandIn] = set()
        for _, was, now in sorted(candidates, reverse=True):
            free = paired.isdisjoint((was, now))
            if free and self.bindings.unify(str(was).encode(), str(now).encode()):
                paired |= {was, now}

    def _read(self, call: OpenCall) -> Decision:
        if within := _within(call):
            recorded = self.tape.first_unused(self.tape.equal_calls(call, within))
            if recorded:
                self.tape.use(recorded)
                return Decision("recorded", recorded)
            if not self._live_reads:
                self._left_recording(call, recorded_elsewhere=False)
        answer = super()._read(call)
        recorded = answer.recorded
        if recorded and call.tool and call.tool.replay_at_http:
            return Decision("recorded", recorded, rerun=recorded.error != UNFINISHED)
        return answer

    def _equal_calls(self, call: OpenCall) -> list[Call]:
        tool = call.tool
        if within := _within(call):
            return self.tape.equal_calls(call, within)
        equal = super()._equal_calls(call)
        if tool is None or call.parent or not self.has_changed(tool):
            return equal
        writes = call.effect == "write" or any(map(self.tape.is_write, equal))
        if self._live_reads and not writes:
            return []
        if equal:
            self.outdated.add(tool.name)
        return equal


def _within(call: OpenCall) -> int:
    """The recorded call whose body is being run again around this one, if any."""
    answer = call.parent.answer if call.parent else None
    return answer.recorded.n if answer and answer.recorded and answer.rerun else 0


def _surroundings(data: bytes) -> dict[stand_ins.StandIn, list[str]]:
    words = list(_WORD.finditer(data.decode()))
    masked = ["" if word.lastgroup else word[0] for word in words]
    found: dict[stand_ins.StandIn, list[str]] = {}
    for at, word in enumerate(words):
        if word.lastgroup:
            around = masked[max(0, at - _CONTEXT) : at + _CONTEXT + 1]
            found.setdefault(stand_ins.from_match(word), around)
    return found
