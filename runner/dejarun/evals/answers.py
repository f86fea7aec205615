"""What a trace shows of the model's answers: whether one was read, and what it did."""

import re
from collections import defaultdict
from typing import Any, Literal

from msgspec import Struct

from dejarun.drift.watch import CALL, NOTHING, TEXT
from dejarun.expect import Observation
from dejarun.expect.observation import texts_in
from dejarun.providers import Problem, problem_in
from dejarun.providers.wire import events
from dejarun.text import shorten
from dejarun.trace.events import Call, Trace, response_text
from dejarun.trace.turns import polls_of, reply_to

_NOT_AN_ANSWER = re.compile(r'\s*(<|(\{\s*("choices":\s*\[\s*\]\s*)?\})?\s*$)')
_TELLING = 12  # characters; a shorter text is found inside another by chance


class ModelAnswer(Struct):
    """What came of one request to a model."""

    # "foreign": it is in a format that nothing here reads, and the agent showed none of it.
    state: Literal["read", "empty", "pending", "foreign", "refused", "malformed"]
    tools: list[str] = []
    problem: Problem | None = None  # set when the state is "refused" or "malformed"

    @property
    def action(self) -> str | None:
        if self.state != "read":
            return NOTHING if self.state in ("empty", "malformed") else None
        names = ", ".join(sorted({" ".join(name.split()) for name in self.tools}))
        return CALL + shorten(names, 200) if names else TEXT


def answers_in(trace: Trace, seen: Observation) -> list[ModelAnswer]:
    """The model's answer in each turn that `seen` covers, taken from the turn's last attempt."""
    numbers = {turn.number for turn in seen.turns}
    # A model tool's own requests come after it, and say more than its result does.
    last = {
        call.turn: call
        for call in trace.calls
        if call.effect == "model" and call.turn in numbers and call.source != "blocked"
    }
    calls = (c for c in last.values() if c.kind != "http" or not reply_to(c, trace).is_compaction)
    return [_answer(call, trace, seen) for call in calls]


def refusals_in(trace: Trace, recorded: Trace) -> list[Problem]:
    """What the provider refused or failed at, and no retry of the same request made good."""
    asked = [
        c for c in trace.calls if c.effect == "model" and c.kind == "http" and c.source == "live"
    ]
    found = ((c, _problem(c, trace) or _in_place_of_answer(c, trace, recorded)) for c in asked)
    return [
        problem
        for call, problem in found
        if problem and problem.kind != "output"
        if not any(later.n > call.n and later.args == call.args for later in asked)
    ]


def _in_place_of_answer(call: Call, trace: Trace, recorded: Trace) -> Problem | None:
    """A gateway's own error, under HTTP 200, from an endpoint that gave the recording an answer."""
    if not isinstance(call.result, dict) or call.error or call.stream == "closed":
        return None
    if reply_to(call, trace).known:
        return None
    before = (c for c in recorded.calls if c.kind == "http" and c.name == call.name)
    if not any(reply_to(each, recorded).known for each in before):
        return None
    return Problem("retry", call.result["status"], " ".join(response_text(call).split()))


def _problem(call: Call, trace: Trace) -> Problem | None:
    last = (polls_of(call, trace) or [call])[-1]
    if not isinstance(last.result, dict):
        return None
    status, body = last.result["status"], response_text(last)
    problem = problem_in(status, body, read_to_end=last.stream != "closed" and not last.error)
    is_text = isinstance(last.result.get("body"), str | None) and not last.error
    if not problem and is_text and _NOT_AN_ANSWER.match(body):
        return Problem("retry", status, "it held no answer")
    return problem


def _answer(call: Call, trace: Trace, seen: Observation) -> ModelAnswer:
    made = [each.tool for each in seen.calls if each.turn == call.turn]
    if call.kind != "http":
        said = any(turn.said.strip() for turn in seen.turns if turn.number == call.turn)
        if said or made or isinstance(call.result, bool):
            return ModelAnswer("read", made)
        return ModelAnswer("pending" if call.error else "empty")
    if not isinstance(call.result, dict):
        return ModelAnswer("pending")
    reply = reply_to(call, trace)
    if problem := _problem(call, trace):
        return ModelAnswer("malformed" if problem.kind == "output" else "refused", problem=problem)
    if reply.pending:
        return ModelAnswer("pending")
    if reply.tool_calls or reply.text.strip():
        return ModelAnswer("read", [each.name for each in reply.tool_calls])
    if call.error:
        return ModelAnswer("pending")
    if reply.known:
        return ModelAnswer("empty")
    return (
        ModelAnswer("read", made)
        if _is_echoed(response_text(call), seen)
        else ModelAnswer("foreign")
    )


def _is_echoed(body: str, seen: Observation) -> bool:
    """Whether the agent returned some text of this body, or made a call with one."""
    used = {
        text.strip() for text in texts_in([seen.result, [[c.tool, c.args] for c in seen.calls]])
    }
    if isinstance(seen.result, list):
        used.add("".join(texts_in(seen.result)).strip())
    parts = events(body)
    streamed = defaultdict[str, list[Any]](list)
    for part in parts:
        for key, value in part.items():
            streamed[key].append(value)
    joined = ("".join(texts_in(values)) for values in streamed.values())
    texts = {text.strip() for text in (*texts_in(parts or body), *joined)} - {""}
    return any(
        text in used or (len(text) >= _TELLING and any(text in each for each in used))
        for text in texts
    )
