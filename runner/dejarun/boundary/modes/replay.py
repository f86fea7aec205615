"""The replay mode: every call is answered from the trace, and all of the trace is used."""

import re
import time
from copy import copy
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from dejarun.boundary.core.call import LIVE, UNFINISHED, Decision, OpenCall, StopRun
from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.modes.sealed import SealedMode
from dejarun.boundary.tape.divergence import Explainer, describe_call, outcome_hint, prompt_notice
from dejarun.boundary.tape.serve import pacer_for, skip_sleeps
from dejarun.common.codes import Code
from dejarun.common.diff import Change, changes
from dejarun.common.results import Finding
from dejarun.common.text import plural
from dejarun.errors import DejarunError, Divergence
from dejarun.redaction import streams
from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Call, End, Input, Raised, Trace

_MOST_FINDINGS = 10
_MOST_REFUSALS = 200  # an agent that swallows each divergence could loop for ever
_LONGEST_WAIT = 3.0  # seconds
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class ReplayMode(SealedMode):
    """The mode of a strict or loose replay.

    `to_dry_run` and `to_renew` are remedies, in the words of the command or mark that starts it.
    """

    def __init__(
        self,
        trace: Trace,
        *,
        max_misses: int | None = None,  # if given, the replay is loose
        dry_run: bool = False,
        any_prompt: bool = False,
        judge_outcome: bool = True,
        label: str | None = None,
        redact: dict[str, Any] | None = None,
        to_dry_run: str = "set dry_run",
        to_renew: str = "Record it again, or run: dejarun refresh",
    ) -> None:
        super().__init__(trace, dry_run=dry_run, asks_model=False, redact=redact)
        self.run.id = trace.header.id  # an agent may return its id, or pass it to a tool
        self.to_dry_run, self.to_renew = to_dry_run, to_renew
        self.misses, self.has_live_calls = 0, max_misses is not None
        self._max_misses, self._judge_outcome = max_misses, judge_outcome
        self._explain = Explainer(self.tape, label, any_prompt)
        self._refusals = 0
        self._refused_at: dict[Code, float] = {}
        self.tape.pacer = pacer_for(self.trace)
        self.find_stale()
        if self.stale:
            raise self.stale_error()

    def decide(self, call: OpenCall) -> Decision:
        parent = call.parent
        if self.run.closed:
            self._refuse("call_after_end", call, "was called after the replay had ended")
        if self.is_stale(call.tool):
            skip_sleeps(self.run)
            raise self.stale_error()
        if call.effect == "local":
            return LIVE
        if call.kind == "memory":
            return self._load(call)
        if call.effect == "write" and not self.dry_run:
            self._block_write(call, "is a write")
        if parent and parent.is_live:
            if call.effect == "write":
                self._refuse("write_blocked", call, "is a write inside a read that went live")
            return LIVE
        enclosing = parent.answer.recorded if parent and parent.answer else None
        within = enclosing.n if enclosing else 0
        recorded = self.tape.next_if_identical(call, within)
        if recorded is None:
            equal = self.tape.equal_calls(call, within)
            recorded = self.tape.first_unused(equal) or self._despite_prompt(call, within)
            if recorded is None:
                return self._missed(call, within, len(equal))
        if self.tape.is_write(recorded) and not self.dry_run:
            self._block_write(call, "made a write when it was recorded")
        self._check_order(call, recorded)
        rerun = self._reruns(call, recorded) and recorded.error != UNFINISHED
        self.tape.use(recorded, with_inside=not rerun)
        return Decision("recorded", recorded, None, rerun)

    def _reruns(self, call: OpenCall, recorded: Call) -> bool:
        """Whether a tool's body runs again, against its recorded HTTP."""
        return bool(call.tool and call.tool.replay_at_http)

    def _load(self, call: OpenCall) -> Decision:
        """Answer a memory load from the trace. Not even a loose replay reads the real store."""
        equal = self.tape.equal_calls(call)
        if not equal:
            remedy = (
                "A replay never reads the real store. If the id of the conversation is not the "
                "same in every process, pass it to the agent as an argument."
            )
            self._diverge(replace(self._explain.miss(call, 0), remedy=remedy))
        return Decision("recorded", equal[0])

    def _despite_prompt(self, call: OpenCall, within: int) -> Call | None:
        if not (self._explain.any_prompt and call.effect == "model"):
            return None
        equal = self.tape.equal_calls(call, within, any_prompt=True)
        recorded = self.tape.first_unused(equal)
        if recorded and not self._has_prompt_notice():
            self.notices.append(self._explain.prompt_notice(call, recorded))
        return recorded

    def _has_prompt_notice(self) -> bool:
        return any(notice.code == "prompt_changed" for notice in self.notices)

    def _check_order(self, call: OpenCall, recorded: Call) -> None:
        for earlier in self.tape.overtaken(recorded):
            if self._max_misses is None or self.tape.is_write(earlier):
                what = f"came before {describe_call(earlier)}, which was dropped or moved"
                self._refuse("out_of_order", call, what)
        if self._max_misses is not None and self._moved_past_a_write(recorded):
            self._refuse("out_of_order", call, "came after a write that it was recorded before")

    def _moved_past_a_write(self, recorded: Call) -> bool:
        later = (c for c in self.tape.children[recorded.parent] if c.n in self.tape.used)
        return any(self.tape.is_write(c) and recorded in self.tape.overtaken(c) for c in later)

    def _missed(self, call: OpenCall, within: int, times_recorded: int) -> Decision:
        if self.tape.pacer:
            self.tape.pacer.give_up()
        if times_recorded:
            what = f"was called once more than the {plural(times_recorded, 'time')} recorded"
            finding = self._finding("extra_call", call, what)
        else:
            finding = self._explain.miss(call, within)
        if self._max_misses is None or call.effect == "write" or call.kind == "agent":
            self._diverge(finding)
        if call.effect == "model":
            turn = self.tape.first_unused(self.tape.namesakes(call, within))
            if turn is None:
                self._diverge(finding)
            if not self.misses:  # later requests differ because of the first miss
                self._count_miss(finding)
            self.tape.use(turn)
            return Decision("recorded", turn)
        if self.bindings.holds_stand_in(call.args + repr(call.headers).encode()):
            self._refuse("stand_in_not_sent", call, "holds a redacted value, so it was not sent")
        self._count_miss(finding)
        return LIVE

    def _count_miss(self, finding: Finding) -> None:
        self.misses += 1
        if self.misses > (self._max_misses or 0):
            message = (
                f"{finding.message}; that is miss {self.misses}, of {self._max_misses} allowed"
            )
            self._diverge(replace(finding, code="too_many_misses", message=message))
        self.notices.append(replace(finding, code="miss", severity="notice"))

    def _block_write(self, call: OpenCall, why: str) -> NoReturn:
        remedy = f"It did not run. To answer writes with their recorded results, {self.to_dry_run}."
        self._refuse("write_blocked", call, f"{why}, and this replay is not a dry run", remedy)

    def _finding(self, code: Code, call: OpenCall, what: str, remedy: str | None = None) -> Finding:
        name = self._explain.name(call)
        return self._explain.finding(code, f"at call {call.n}", f"{name} {what}", remedy=remedy)

    def _refuse(self, code: Code, call: OpenCall, what: str, remedy: str | None = None) -> NoReturn:
        self._diverge(self._finding(code, call, what, remedy))

    def _diverge(self, finding: Finding) -> NoReturn:
        # Kept as well as raised, since frameworks swallow exceptions. After the first finding, only
        # a blocked side effect is added, as the rest follow from the first.
        news = finding.code.endswith("_blocked") and finding not in self.findings
        if not self.findings or (news and len(self.findings) < _MOST_FINDINGS):
            self.findings.append(finding)
        self._refusals += 1
        # An agent that waits in some other way than by sleeping is stopped at its next attempt.
        waited = time.monotonic() - self._refused_at.setdefault(finding.code, time.monotonic())
        if self._refusals > _MOST_REFUSALS or (waited > _LONGEST_WAIT and not self.run.closed):
            raise StopRun
        skip_sleeps(self.run)
        raise Divergence([finding])

    def on_block_end(self) -> None:
        self.wait_for_threads()

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        self._diverge(Finding(code, "breaking", what, remedy=remedy))

    def on_read_past_end(self, call: OpenCall) -> None:
        self._refuse("stream_overrun", call, "was read further than it was while recording")

    def on_input(self, agent: Agent, given: Input) -> None:
        self._explain.agent = agent
        recorded = self.trace.input
        if recorded is None:
            self._judge_outcome = False  # the trace's outcome is a block's, not an agent's
        elif differences := self._differences(recorded.arguments, given.arguments):
            what = f"{agent.name} was given other arguments than were recorded"
            self._diverge(self._explain.finding("input_changed", "at its start", what, differences))

    def on_call_end(self, call: OpenCall) -> None:
        recorded = call.answer.recorded if call.answer else None
        if recorded is None or self.findings:
            return
        if unmade := self.tape.unused(recorded.n):
            self._diverge(self._never_made(unmade))
        if differences := self._ending_differences(recorded, call, nested=True):
            what = f"{recorded.name} made another result of its recorded HTTP"
            where = f"at call {call.n}"
            self._diverge(self._explain.finding("result_changed", where, what, differences))

    def verdict(self) -> DejarunError | None:
        """The error that says why a closed run was not a faithful replay, or None if it was."""
        self.find_stale(final=True)
        if self.stale:
            return self.stale_error()
        if not self.findings:
            found = self._unmade_calls(), self._changed_outcome(), self._unseen_change()
            self.findings += filter(None, found)
        return Divergence(self.findings) if self.findings else None

    def _unmade_calls(self) -> Finding | None:
        # A write that was left to finish in the background still has to be begun.
        ran_out = self.trace.end is not None and self.trace.end.status != "cancelled"
        unmade = [
            call
            for call in self.tape.unused()
            if call.error != UNFINISHED or (ran_out and self.tape.is_write(call))
        ]
        # In a loose replay, a changed read counts as one miss, and not also as an unmade call.
        if len(unmade) > (self._max_misses or 0) or any(map(self.tape.is_write, unmade)):
            return self._never_made(unmade)
        if len(unmade) > self.misses:
            self.misses = len(unmade)
            self.notices.append(replace(self._never_made(unmade), severity="notice"))
        return None

    def _unseen_change(self) -> Finding | None:
        """Report a change to the declared prompt or model that no call has shown.

        A model tool may take its prompt and model from elsewhere than its arguments.
        """
        asked = (c for c in self.tape.children[0] if c.effect == "model" and c.kind == "tool")
        if not self._explain.declared_changes() or (first := next(asked, None)) is None:
            return None
        what = f"the agent declares another prompt or model than {first.name} was recorded with"
        finding = self._explain.finding("declaration_changed", f"at call {first.n}", what)
        if self._explain.declared_cause() == "code":  # `prompt_change: notice` excuses it
            if not self._has_prompt_notice():
                self.notices.append(prompt_notice())
            return None
        if not self._max_misses:
            return finding
        if not self.misses:  # as with a changed request, it counts only as the first miss
            self._count_miss(finding)
        return None

    def _never_made(self, unmade: list[Call]) -> Finding:
        what = f"{plural(len(unmade), 'recorded call')} never came"
        listed = "\n".join(describe_call(call) for call in unmade[:5])
        return self._explain.finding("call_not_made", "at its end", what, nearest=listed)

    def _changed_outcome(self) -> Finding | None:
        end, outcome = self.trace.end, self.run.outcome
        if end is None or outcome is None:
            return None
        if self.trace.input and self.run.agent is None:
            what = f"the agent {self.trace.input.agent} was never called"
            return self._explain.finding("agent_not_called", "at its end", what)
        if not self._judge_outcome:
            return None
        if self.run.agent and self.run.agent.ignore_result:
            end, outcome = _comparable(self.run.agent, end, outcome)
        if end.status == "cancelled" and (outcome.cancelled or not outcome.error):
            differences = self._differences_until_cancelled(end, outcome)
        else:
            differences = self._ending_differences(end, outcome)
        differences += self._differences({"fail()": end.failure}, {"fail()": self.run.failure})
        if not differences:
            return None
        what = "the outcome is not the recorded one"
        hint = outcome_hint(differences)
        finding = self._explain.finding(
            "outcome_changed", "at its end", what, differences, remedy=hint
        )
        raised_alike = (end.error is None) == (outcome.error is None)
        failed_alike = (end.failure is None) == (self.run.failure is None)
        if self.misses and raised_alike and failed_alike:  # a live read may change the result
            self.notices.append(replace(finding, severity="notice"))
            return None
        return finding

    def _differences_until_cancelled(self, end: End, outcome: OpenCall) -> list[Change]:
        """Compare a cancelled run's stream up to the point where it stopped.

        Where it stopped was chance, but what it had streamed by then was not.
        """
        if not (end.stream and isinstance(end.result, list)) or outcome.result_problem:
            return []
        before = streams.joined(end.result)
        after = streams.joined(streams.redact_chunks(outcome.chunks or [], self.bindings.redactor))
        after = streams.as_far_as(after, before)
        if outcome.cancelled:  # a run that ended by itself must have got at least as far
            before = streams.as_far_as(before, after)
        return self._differences({"result": before}, {"result": after})

    def _ending_differences(
        self, recorded: Call | End, call: OpenCall, *, nested: bool = False
    ) -> list[Change]:
        before = {"result": recorded.result, "raised": _raised(recorded.error)}
        after = {"result": call.chunks, "raised": _raised(call.error)}
        if call.result is not None:
            after["result"] = msgspec.json.decode(call.result)
        before["returned"] = recorded.returned
        after["returned"] = call.returned_value and msgspec.json.decode(call.returned_value)
        if call.result_problem:
            after["result"] = f"<{call.result_problem}>"
        elif call.chunks is not None and recorded.stream and isinstance(recorded.result, list):
            redacted = streams.redact_chunks(call.chunks, self.bindings.redactor)
            before["result"], after["result"] = map(streams.joined, (recorded.result, redacted))
        return self._differences(before, after, nested=nested)

    def _differences(self, recorded: Any, live: Any, *, nested: bool = False) -> list[Change]:
        key = canonical(recorded)
        if key == canonical(live):
            self.bindings.saw(key)
            return []
        redacted = self.bindings.redactor.value(live)
        if self.bindings.unify(key, canonical(redacted), nested=nested):
            return []
        return list(changes(recorded, redacted))


def _comparable(agent: Agent, end: End, outcome: OpenCall) -> tuple[End, OpenCall]:
    """The recorded end and the new outcome, both without the agent's `ignore_result` paths."""
    recorded = agent.comparable(end.result, is_stream=end.stream is not None)
    outcome = copy(outcome)
    if outcome.result is not None:
        outcome.result = msgspec.json.encode(agent.comparable(msgspec.json.decode(outcome.result)))
    elif outcome.chunks is not None:
        outcome.chunks = agent.comparable(outcome.chunks, is_stream=True)
    return replace(end, result=recorded), outcome


def _raised(error: Raised | None) -> Any:
    return error and _ADDRESS.sub("", error.summary)
