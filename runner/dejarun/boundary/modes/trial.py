"""The mode of a trial or a refresh: the model is live, and the trace answers everything else."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun import providers
from dejarun.boundary.core.call import LIVE, UNFINISHED, Decision, OpenCall, Outcome, StopRun
from dejarun.boundary.core.declarations import Agent, Tool
from dejarun.boundary.modes.fallbacks import Fakes, Fallbacks, OnMiss, borrowed_read, policy_for
from dejarun.boundary.modes.live_model import LiveModel, ModelSwap
from dejarun.boundary.modes.sealed import SealedMode
from dejarun.boundary.tape.divergence import DECLARE_MEMORY, Explainer
from dejarun.boundary.tape.index import Tape
from dejarun.boundary.tape.serve import pacer_for
from dejarun.common.codes import Code
from dejarun.common.diff import brief
from dejarun.common.results import Finding
from dejarun.common.text import plural, strings_in
from dejarun.net.retry_after import pause_before_retry
from dejarun.providers.isolation import Refusal
from dejarun.providers.requests import count_turns, earlier_turns
from dejarun.redaction import stand_ins
from dejarun.redaction.stand_ins import stand_ins_in
from dejarun.trace.codec import values
from dejarun.trace.events import Call, Input, Trace, is_mcp_upkeep, response_text

# Why a trial ends early. "miss": a read had no recorded answer. "write": a write had none.
# "blocked": the agent tried something forbidden. "unfit": the case cannot be tried as recorded.
# "provider": the model gave no answer. "fatal": it will answer no other trial either.
Why = Literal["turns", "miss", "write", "blocked", "unfit", "provider", "fatal", "stale"]

_WHY_REFUSED: dict[Code, Why] = {"approval_not_sent": "write", "stored_state": "unfit"}
# Matches the errors with which a provider rejects recorded history.
_ABOUT_HISTORY = re.compile(
    r"signature|thinking|reasoning|encrypted|previous[_ ](response|interaction|message)|container"
    r"|item with id|tool.(call|use|result)|function.call|\bstore\b",
    re.IGNORECASE,
)
_ADD_A_STUB = 'Answer it with "stubs", "borrow" or "fakes", or judge sooner with "turns".'


class EarlyEnd(Struct):
    """Why a trial was ended, and where."""

    why: Why
    finding: Finding  # a notice, not yet redacted
    calls: int  # how many calls had begun
    turn: int
    tool: str | None = None  # the one that had no answer


class RecordedAnswers:
    """Chooses between recorded calls with equal arguments, by the writes that a trial has made."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._writes: list[Call] = []  # the recorded writes that the trial has repeated
        self._wrote_otherwise = False
        self._served: set[int] = set()

    @property
    def has_written(self) -> bool:
        return bool(self._writes) or self._wrote_otherwise

    def write(self, equal: list[Call]) -> Call | None:
        """Take the first unused equal write. If there is none, recorded reads are now outdated."""
        if recorded := next((call for call in equal if call.n not in self._tape.used), None):
            self._tape.use(recorded)
            self._writes.append(recorded)
        self._wrote_otherwise |= recorded is None
        return recorded

    def read(self, equal: list[Call]) -> Call | None:
        """Take the next equal read that followed the same writes, or else repeat the last one."""
        fitting = [recorded for recorded in equal if self._after_the_same_writes(recorded)]
        if not fitting:  # frameworks list the tools again on every turn
            fitting = [each for each in equal if is_mcp_upkeep(each.kind, each.name)]
        if not fitting:
            return None
        recorded = next((call for call in fitting if call.n not in self._served), fitting[-1])
        self._served.add(recorded.n)
        return recorded

    def _after_the_same_writes(self, read: Call) -> bool:
        if self._wrote_otherwise or next(self._tape.overtaken(read), None):
            return False
        later = (write for write in self._writes if write.n > read.n)
        return not any(c is read for write in later for c in self._tape.overtaken(write))


class TrialMode(SealedMode):
    """The mode of an eval's trial. Its `halt` stays None if the agent finishes by itself.

    With `refresh`, the run will replace its trace. It then follows the trace as closely as a replay
    would, and accepts a stale one.
    """

    def __init__(
        self,
        trace: Trace,
        *,
        dry_run: bool,
        from_turn: int = 1,
        turns: int | None = None,
        max_misses: int = 0,  # how many reads may go live
        on_miss: OnMiss = "live",  # which tools' reads may
        stubs: Callable[[OpenCall], Decision | None] = lambda request: None,
        redact: dict[str, Any] | None = None,
        allow_hosted_tools: Iterable[str] = (),
        model: ModelSwap | None = None,  # asked in place of the one that the agent names
        asks_model: bool = True,
        refresh: bool = False,
        fallbacks: Fallbacks | None = None,
        fakes: Callable[[dict[str, Any], Input | None], Any] | None = None,
    ) -> None:
        super().__init__(trace, dry_run=dry_run, asks_model=asks_model, redact=redact)
        self.halt: EarlyEnd | None = None
        self.misses = 0
        self.outdated: set[str] = set()  # tools that a refresh answered from an older schema
        self.last_turn = None if turns is None else from_turn + turns - 1
        self.first_live_turn = from_turn
        self._max_misses, self._on_miss, self._stubs = max_misses, on_miss, stubs
        self._live_model = LiveModel(
            allow_hosted_tools, self.trace.calls, self.bindings.redactor, model
        )
        self._is_refresh, self.tape.pacer = refresh, pacer_for(self.trace) if refresh else None
        self._fallbacks, self._make_fakes = fallbacks or Fallbacks(), fakes
        self._fakes: Fakes | None = None
        self._asking: OpenCall | None = None
        # Keep each turn's last attempt, which is the one that the recorded agent used.
        self._turns = {c.turn: c for c in self.trace.calls if c.effect == "model" and not c.parent}
        self._answers = RecordedAnswers(self.tape)
        self._served: set[int] = set()
        # The turn numbers given to live requests that overtook recorded ones.
        self._own_turns: dict[bytes, int] = {}
        self._grown: dict[Tool, bool] = {}
        self._sendings: dict[int, int] = {}
        self._unanswered: dict[int, str] = {}  # by turn, until a retry succeeds
        self.find_stale()
        if self.stale:
            raise self.stale_error()

    def tolerates(self, tool: Tool) -> bool:
        """Whether a tool has only gained optional parameters, so that old calls still fit."""
        if self._is_refresh:
            return True
        if tool not in self._grown:
            hashes = {schema for name, _, schema in self._hashes if name == tool.name}
            recorded = self.tape.arguments_of(tool.name)
            self._grown[tool] = all(tool.has_grown_from(each, recorded) for each in hashes)
        return self._grown[tool]

    def on_input(self, agent: Agent, given: Input) -> None:
        """Create the fakes here, so that their factory runs under the guard too."""
        if self._make_fakes:
            try:
                made = self._make_fakes(self.recorded_arguments(), self.trace.input)
            except Exception as error:
                self._broken_fake(f"the fakes' factory raised {type(error).__name__}: {error}")
            self._fakes = Fakes(made, self._broken_fake)

    def _broken_fake(self, message: str) -> NoReturn:
        with self.run.lock:
            self._stop("blocked", "fake_error", message, 'Fix the code that "fakes" names.')

    def decide(self, call: OpenCall) -> Decision:
        self._asking = call
        decision = self._decide(call)
        self._asking = None
        if decision.recorded and call.kind == "http":
            self._live_model.saw(call, self.run.restore(response_text(decision.recorded)))
        if decision.recorded and self._fakes and not call.parent:
            self._fakes.note_served(call, decision.recorded)
        return decision

    def _decide(self, call: OpenCall) -> Decision:
        if self.halt or self.run.closed:
            raise StopRun("the trial has ended")
        if self.is_stale(call.tool):
            self._stop("stale", "stale_trace", str(self.stale_error()))
        if call.kind == "agent" or call.effect == "local" or self._live_model.polled_for(call):
            return LIVE
        if self._fakes and self._fakes.has_made(call):
            return self._for_a_fake(call)
        if self._make_fakes and self.run.agent and not self._fakes:
            self._broken_fake(f"the fakes' factory called {call.name}, which only a method may")
        if call.kind == "memory":
            return self._load(call)
        if call.kind == "value":
            return self._value(call)
        if call.effect == "model":
            return self._model(call)
        if call.effect == "write":
            return self._write(call)
        decision = self._read(call)
        if self._is_refresh and decision.recorded and call.tool and call.tool.replay_at_http:
            return replace(decision, rerun=decision.recorded.error != UNFINISHED)
        return decision

    def _for_a_fake(self, call: OpenCall) -> Decision:
        """Decide on a call that a fake has made."""
        if call.effect == "model":
            return self._live(call, is_agents=False)
        if call.kind != "value":
            self._broken_fake(f"a fake called {self._describe(call)}, and may only ask a model")
        return LIVE

    def _fake(self, call: OpenCall, *, is_recorded: bool) -> Decision | None:
        """A fake's answer to a call, or None.

        From the first live turn on, a fake answers all its calls, so that its state holds.
        """
        is_early = self._is_refresh or call.turn < self.first_live_turn
        return self._fakes.answer(call) if self._fakes and not (is_recorded and is_early) else None

    def _value(self, call: OpenCall) -> Decision:
        recorded = self.tape.first_unused(self.tape.namesakes(call))
        if recorded is None or call.parent:
            return LIVE
        self.tape.use(recorded)
        return Decision("recorded", recorded)

    def _load(self, call: OpenCall) -> Decision:
        if not (loads := self.tape.equal_calls(call)):
            message = f"{self._describe(call)} is not in the trace, and no store is read"
            self._stop("miss", "left_recording", message)
        return Decision("recorded", loads[0])

    def _model(self, call: OpenCall) -> Decision:
        if self._is_refresh and not (call.parent and call.parent.is_live):
            recorded = self._use_counterpart(call)
            if self.run.may.ask_model:
                return self._live(call)
            if recorded is None:
                message = f"the trace holds no answer for turn {call.turn}"
                self._stop("miss", "no_recorded_answer", message)
            return Decision("recorded", recorded)
        if not call.parent:
            if call.turn == 1:
                self._check_history(call)
            if recorded := self._recorded_turn(call):
                return Decision("recorded", recorded)
            if self.last_turn is not None and call.turn > self.last_turn:
                self._stop("turns", "turns_done", "the case's live turns are done")
        return self._live(call)

    def _use_counterpart(self, call: OpenCall) -> Call | None:
        """Mark as used the recorded request that a refresh's request replaces, edited or not."""
        tape, within = self.tape, _within(call)
        recorded = tape.first_unused(tape.equal_calls(call, within))
        if recorded is None:
            alike = tape.equal_calls(call, within, any_prompt=True)
            recorded = tape.first_unused(alike) or tape.first_unused(tape.namesakes(call, within))
            if recorded and stand_ins.may_hold(before := values.canonical(recorded.args)):
                now = msgspec.json.decode(self.bindings.redactor.json(call.args))
                self.bindings.pair_by_context(before, values.canonical(now))
        if recorded:
            tape.use(recorded, with_inside=False)
        return recorded

    def _live(self, call: OpenCall, *, is_agents: bool = True) -> Decision:
        try:
            return self._live_model.decide(call, is_agents=is_agents)
        except Refusal as refusal:
            why = _WHY_REFUSED.get(refusal.code, "blocked")
            self._stop(why, refusal.code, str(refusal), refusal.remedy)

    def _check_history(self, request: OpenCall) -> None:
        """Check that a request brings the recorded history.

        Memory that is not recorded has moved on since, or is empty in a worker.
        """
        if request.problem or (first := self._nearest_turn(request)) is None:
            return
        before, now = (
            [
                (role, stand_ins.IN_TEXT.sub("", text))
                for role, text in earlier_turns(args.get("body") if first.kind == "http" else args)
            ]
            for args in (first.args, self.bindings.redactor.value(request.tree()))
        )
        if before != now:
            self._stop(
                "unfit",
                "history_differs",
                f"the first request has another history than the recording: "
                f"{plural(len(now), 'earlier message')}, where that had {len(before)}"
                + (" other ones" if len(before) == len(now) else ""),
                DECLARE_MEMORY,
            )

    def _recorded_turn(self, call: OpenCall) -> Call | None:
        """Return the recorded answer to a request before the first live turn, or else None.

        Requests made side by side may come in another order, and then trade their turns.
        """
        first_live = self.first_live_turn
        if call.args in self._own_turns and call.attempt > 1:
            call.turn = self._own_turns[call.args]
            return None
        is_owed = any(t < first_live and c.n not in self._served for t, c in self._turns.items())
        if call.turn >= first_live and not (self._own_turns and is_owed):
            return None
        recorded = self._nearest_turn(call) if call.attempt == 1 else None
        recorded = recorded or self._turns.get(call.turn)
        if recorded is None or recorded.kind != call.kind:
            message = f"the trace holds no answer for turn {call.turn}"
            self._stop("miss", "left_recording", message, "Lower from_turn.")
        self._served.add(recorded.n)
        call.turn = recorded.turn
        if recorded.turn < first_live:
            return recorded
        self._own_turns[call.args] = recorded.turn
        return None

    def _nearest_turn(self, call: OpenCall) -> Call | None:
        """Find the next recorded turn, or a concurrent one whose request is closer to this one."""
        unserved = (each for each in self._turns.values() if each.n not in self._served)
        if not (waiting := [each for each in unserved if each.kind == call.kind]):
            return None
        first = waiting[0]
        # A later turn of a lane follows from its earlier one, unless the two overlapped.
        heads = {each.lane: each for each in reversed(waiting)}.values()
        beside = [each for each in waiting if each in heads or each.n <= first.until]
        if len(beside) == 1 or call.problem:
            return first
        asked = self.bindings.redactor.value(call.tree())
        length, words = count_turns(asked), _words(asked)

        def distance(recorded: Call) -> tuple[bool, int]:
            # The length comes first, since a longer prompt may share words with a later turn.
            theirs = _words(recorded.args)
            apart = ((words - theirs) + (theirs - words)).total()
            return count_turns(recorded.args) != length, apart

        return min(beside, key=distance)

    def _read(self, call: OpenCall) -> Decision:
        if within := _within(call):
            if recorded := self.tape.first_unused(self.tape.equal_calls(call, within)):
                self.tape.use(recorded)
                return Decision("recorded", recorded)
            if not self._max_misses:
                self._left_recording(call, recorded_elsewhere=False)
        if call.parent and call.parent.effect == "read":
            if _is_post(call):
                self._check_post(call, call.parent)
            return self._live_read(call)  # part of a miss that was counted
        equal = self._equal_calls(call)
        if any(map(self.tape.is_write, equal)):
            return self._write(call)
        if stubbed := self._stubs(call):
            return stubbed
        recorded = self._answers.read(equal)
        if faked := self._fake(call, is_recorded=bool(recorded)):
            return faked
        if recorded:
            return Decision("recorded", recorded)
        if not self._answers.has_written:
            borrowed = borrowed_read(self._fallbacks, call, self.bindings.redactor)
            if borrowed:
                return Decision("recorded", borrowed)
        may_go_live = policy_for(self._on_miss, call.name) == "live"
        self.misses += may_go_live
        if not may_go_live or self.misses > self._max_misses:
            self._left_recording(call, recorded_elsewhere=bool(equal))
        return self._live_read(call)

    def _check_post(self, call: OpenCall, tool: OpenCall) -> None:
        """Stop a POST inside a live read, unless something shows that it only reads.

        That is a recorded read with the same path, a provider's format, or an `on_miss` that names
        its tools. A refresh is asked to make reads that the trace lacks.
        """
        if self._is_refresh or not isinstance(self._on_miss, str):
            return
        url = urlsplit(call.url or "")
        reads = (each for each in self.trace.calls if _is_post(each) and each.effect == "read")
        is_recorded = any(urlsplit(each.args["url"]).path == url.path for each in reads)
        known = providers.endpoint_effect("POST", url.path, call.tree().get("body"))
        if not (is_recorded or known == "read"):
            message = f"{self._describe(call)} was not sent, as the trace holds no such read"
            remedy = f'If it changes nothing, name its tool: "on_miss: {{{tool.name}: live}}".'
            self._stop("miss", "left_recording", message, remedy)

    def _equal_calls(self, call: OpenCall) -> list[Call]:
        if within := _within(call):
            return self.tape.equal_calls(call, within)
        if call.parent:  # a model tool's body may run the tool loop itself
            turn = self._turns.get(call.turn) if call.parent.effect == "model" else None
            return self.tape.equal_calls(call, turn.n) if turn else []
        equal: list[Call] = self.tape.equal_calls(call)
        if call.tool is None or not self.has_changed(call.tool):
            return equal
        equal = equal or self._under_older_schema(call, call.tool.defaults)
        if self._is_refresh and equal:
            writes = call.effect == "write" or any(map(self.tape.is_write, equal))
            if self._max_misses and not writes:
                return []  # it may be read again, under today's schema
            self.outdated.add(call.name)
        return equal

    def _under_older_schema(self, call: OpenCall, defaults: dict[str, Any]) -> list[Call]:
        """Find recorded calls that differ only by a dropped parameter, or a new one's default."""
        redactor = self.bindings.redactor
        given = redactor.value(call.tree())
        if not isinstance(given, dict):
            return []

        def fits(recorded: dict[str, Any]) -> bool:
            try:
                added = {name: defaults[name] for name in given if name not in recorded}
                then = {name: recorded[name] for name in given if name in recorded}
                then |= redactor.value(values.encode(added))
            except (KeyError, values.Unencodable):
                return False
            return self.bindings.unify(values.canonical(then), values.canonical(given))

        namesakes = self.tape.namesakes(call)
        return [each for each in namesakes if isinstance(each.args, dict) and fits(each.args)]

    def _live_read(self, call: OpenCall) -> Decision:
        if stand_ins_in(call.args + repr(call.headers).encode()):
            message = f"{self._describe(call)} holds a redacted value, so it was not sent"
            self._stop("miss", "stand_in_not_sent", message, _ADD_A_STUB)
        return LIVE

    def _left_recording(self, call: OpenCall, *, recorded_elsewhere: bool) -> NoReturn:
        message, detail = f"{self._describe(call)} is not in the trace", None
        if recorded_elsewhere:
            message += " after the same writes"
        elif self.tape.namesakes(call):
            detail = Explainer(self.tape).miss(call, 0).detail
        if self.misses > self._max_misses > 0:
            message += f"; that is miss {self.misses}, of {self._max_misses} allowed"
        self._stop("miss", "left_recording", message, _ADD_A_STUB, detail)

    def _write(self, call: OpenCall) -> Decision:
        if not self.dry_run:
            message = f"{self._describe(call)} is a write, and this eval is not a dry run"
            remedy = 'It did not run. To answer writes from the trace, set "dry_run: true".'
            self._stop("blocked", "write_blocked", message, remedy)
        recorded = self._answers.write(self._equal_calls(call))
        stubbed = self._stubs(call) or self._fake(call, is_recorded=bool(recorded))
        if recorded:
            return stubbed or Decision("recorded", recorded)
        if not (stubbed or call.stub):
            message = f"the trial ended at {self._describe(call)}, a write with no recorded result"
            self._stop("write", "write_unanswered", message, _ADD_A_STUB)
        return stubbed or Decision("stub", stub=call.stub)

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        self._stop("blocked", code, what, remedy)

    def on_read_past_end(self, call: OpenCall) -> None:
        message = f"{call.name} was read further than it was while recording"
        self._stop("miss", "left_recording", message, _ADD_A_STUB)

    def retry_delay(
        self, call: OpenCall, status: int, headers: dict[str, str], body: str
    ) -> float | None:
        problem = None if self.halt else providers.problem_in(status, body)
        if problem is None or problem.kind != "retry":
            return None
        self._sendings[call.n] = self._sendings.get(call.n, 0) + 1
        return pause_before_retry(self._sendings[call.n], headers, problem.delay)

    def on_call_end(self, call: OpenCall) -> None:
        response = call.response
        body = response.body if response and isinstance(response.body, str) else ""
        if response and response.status < 300:
            self._live_model.saw(call, body)
        is_model = call.effect == "model" or self._live_model.polled_for(call)
        if not (is_model and call.is_live) or call.error == UNFINISHED:
            return
        problem = providers.problem_in(response.status, body) if response else None
        if problem and (found := self._finding_for(problem, call)):
            # Stop here: whatever the agent does next, such as fall back, would not test this model.
            why: Why = "fatal" if problem.is_fatal else "provider"
            self._note(why, found)
        elif call.error:
            self._unanswered[call.turn] = f"{call.error.type}: {call.error.message}"
        else:
            self._unanswered.pop(call.turn, None)

    def _finding_for(self, problem: providers.Problem, call: OpenCall) -> Finding | None:
        """The finding for a provider's problem, or None if the agent may go on.

        In that case the verdict reads the problem from the trace.
        """
        if problem.kind not in ("request", "output") or problem.status == 404:
            return problem.finding()
        is_ours = self.first_live_turn > 1 or (call.answer and call.answer.body)
        is_refused = problem.kind == "request" and problem.status in (400, 422)
        if is_refused and is_ours and _ABOUT_HISTORY.search(problem.said):
            remedy = "It was sent recorded turns. Try a lower from_turn."
            return replace(problem.finding(), code="history_refused", remedy=remedy)
        return None

    def on_block_end(self) -> None:
        if self._is_refresh:
            self.wait_for_threads()

    def on_close(self) -> None:
        self.find_stale(final=True)
        if self.stale:
            self.halt = None
            self._note("stale", Finding("stale_trace", "notice", str(self.stale_error())))
        elif self.findings:
            # No expectation saw this call, so a trial that was ended early cannot pass either.
            self._overrule("blocked", replace(self.findings[0], severity="notice"))
        elif self._live_model.kept_its_model:
            message = "the model was not replaced, as no hooked HTTP client asked it"
            remedy = "Choose the model with env.NAME=VALUE."
            self._overrule("unfit", Finding("model_not_replaced", "notice", message, remedy=remedy))
        self._note_outage()
        if self.halt:
            self.run.outcome = Outcome(cancelled=True)
        super().on_close()

    def _overrule(self, why: Why, finding: Finding) -> None:
        """End the trial for this reason, overriding an earlier end that would let it pass."""
        self._note(why, finding)
        if self.halt and self.halt.why in ("turns", "miss", "write"):
            self.halt.why, self.halt.finding = why, finding

    def _note_outage(self) -> None:
        for error in self._unanswered.values():
            message = f"the model gave no answer ({error})"
            self._note("provider", Finding("provider_error", "notice", message))

    def counts_failures(self) -> bool:
        return not self.halt  # after a halt, the agent is only reacting to it

    def _note(self, why: Why, finding: Finding) -> None:
        """Note why the trial ends. Only the first reason counts."""
        if why in ("turns", "miss", "write", "unfit"):
            self._note_outage()
        if self.halt is None:
            self.halt = EarlyEnd(why, finding, self.run.count, self.run.turn)
            if why in ("miss", "write") and self._asking and self._asking.effect != "model":
                self.halt.tool = self.bindings.redactor.text(self._asking.name)

    def _stop(
        self, why: Why, code: Code, what: str, remedy: str | None = None, detail: str | None = None
    ) -> NoReturn:
        # Noted as well as raised: every later call stops too, whatever the agent catches.
        self._note(why, Finding(code, "notice", what, detail=detail, remedy=remedy))
        raise StopRun(code)

    def _describe(self, request: OpenCall) -> str:
        """Describe a request in a short line.

        It is redacted before it is shortened, or half a secret would get past the rules.
        """
        redactor = self.bindings.redactor
        return f"{redactor.text(request.name)} {brief(redactor.value(request.tree()), 200)}"


def _is_post(call: Call | OpenCall) -> bool:
    return call.kind == "http" and call.name.startswith("POST ")


def _within(call: OpenCall) -> int:
    """Return the recorded number of the enclosing call if a refresh reruns it, or else 0."""
    answer = call.parent.answer if call.parent else None
    return answer.recorded.n if answer and answer.recorded and answer.rerun else 0


def _words(request: Any) -> Counter[str]:
    return Counter(re.findall(r"\w+", " ".join(strings_in(request))))
