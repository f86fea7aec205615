"""Reads the model's answer in each turn of a trace."""

import re
from functools import cached_property

from dejarun.providers import Problem, Reply, ToolCall, problem_in, read_reply
from dejarun.providers.wire import obj
from dejarun.trace.events import Call, Trace, response_text

# Hand-offs and structured answers, which frameworks present to the model as tools.
_RUN_NO_TOOL = ("transfer_to_", "final_result", "set_model_response")
_NOT_AN_ANSWER = r'\s*(<|(\{\s*("choices":\s*\[\s*\]\s*)?\})?\s*$)'


class Exchange:
    """A call to a model, with its answer read.

    The reply is empty unless the call was over HTTP. That of a background request comes from
    the `polls` that fetched it, and is still `pending` if none did.
    """

    def __init__(self, call: Call, trace: Trace) -> None:
        self.call = call
        self.reply = read_reply(response_text(call)) if call.kind == "http" else Reply()
        later = (each for each in trace.calls if each.n > call.n and each.name.startswith("GET "))
        id = self.reply.pending
        self.polls = [c for c in later if c.name.rstrip("/").endswith(f"/{id}")] if id else []
        if answered := [poll for poll in self.polls if poll.result and poll.result["status"] < 300]:
            self.reply = read_reply(response_text(answered[-1]))

    @cached_property
    def problem(self) -> Problem | None:
        """Why the provider's response holds no usable answer, or None if it does or none came."""
        last = (self.polls or [self.call])[-1]
        if last.kind != "http" or not isinstance(last.result, dict):
            return None
        status, body = last.result["status"], response_text(last)
        problem = problem_in(status, body, read_to_end=last.stream != "closed" and not last.error)
        is_text = isinstance(last.result.get("body"), str | None) and not last.error
        if not problem and is_text and re.match(_NOT_AN_ANSWER, body):
            return Problem("retry", status, "it held no answer")
        return problem


def exchanges_in(trace: Trace) -> list[Exchange]:
    """Read the answer to each model call that was not blocked."""
    return [
        Exchange(c, trace) for c in trace.calls if c.effect == "model" and c.source != "blocked"
    ]


def reply_to(call: Call, trace: Trace) -> Reply:
    return Exchange(call, trace).reply


def by_fakes(trace: Trace) -> set[int]:
    """The numbers of the calls that fakes made, which are not the agent's."""
    faked = {call.n for call in trace.calls if call.source == "stub"}
    inside: set[int] = set()
    for call in trace.calls:
        if call.parent in faked or call.parent in inside:
            inside.add(call.n)
    return inside


def unanswered_tools(trace: Trace) -> list[str]:
    """The tools that a model asked for and got a result from, though no recorded call gave one.

    Such a tool ran outside the recording, and would run for real in a replay.
    """
    turns = [c for c in trace.calls if c.effect == "model" and c.kind == "http" and not c.parent]
    made = [call for call in trace.calls if call.kind in ("tool", "mcp")]
    names = (
        ask.name
        for turn in turns
        if turn.turn < turns[-1].turn
        for ask in reply_to(turn, trace).tool_calls
        if not (ask.hosted or ask.name.startswith(_RUN_NO_TOOL))
        and not any(call.n > turn.n and _answers(call, ask, turn) for call in made)
        and not _is_output(ask, turn, turns, trace)
    )
    return list(dict.fromkeys(names))


def _is_output(ask: ToolCall, turn: Call, turns: list[Call], trace: Trace) -> bool:
    """Whether a forced call is a structured answer: it ended the run, or was never sent back."""
    body = obj(turn.args.get("body"))
    config = {key: value for key, value in obj(body.get("toolConfig")).items() if key != "tools"}
    choice = repr([body.get("tool_choice"), config]).lower()
    if not any(f"'{word}'" in choice for word in ("required", "any", ask.name.lower())):
        return False
    ended_well = trace.end is not None and trace.end.status == "ok"
    if ended_well and any(last.name == ask.name for last in reply_to(turns[-1], trace).tool_calls):
        return True
    later = (obj(each.args.get("body")) for each in turns if each.turn > turn.turn)
    said = repr([value for sent in later for key, value in sent.items() if "tool" not in key])
    return (ask.id or ask.name) not in said


def _answers(call: Call, ask: ToolCall, turn: Call) -> bool:
    """Whether a recorded call answers the one that the model asked for.

    A framework may show the model another name for the tool, such as one with a prefix.
    """
    same_args = call.turn == turn.turn and bool(ask.arguments) and ask.arguments == call.args
    return same_args or ask.name.endswith(call.name.rpartition("/")[2])
