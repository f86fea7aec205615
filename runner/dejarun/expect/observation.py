"""What a run did from its first live turn on, as plain values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from dejarun.common.diff import brief
from dejarun.common.text import composed
from dejarun.providers import ToolCall, last_user_text
from dejarun.providers.format import THINKING, without_thinking
from dejarun.providers.requests import earlier_turns
from dejarun.trace.events import Trace, is_mcp_upkeep
from dejarun.trace.plain import plain
from dejarun.trace.turns import Exchange, exchanges_in

# The agent "returned" or "raised"; or it was stopped: after the case's "turns", at a "write"
# that had no answer, or "early" for any other reason, such as a miss.
HowEnded = Literal["returned", "raised", "turns", "write", "early"]

_THINKING_FIELDS = ("reasoning_content", "reasoning_details", "reasoningContent", "thinking_blocks")
_THINKING_IN_A_MESSAGE = ("reasoning", "thinking")  # elsewhere they may be part of the answer
_OTHER_SPEAKERS = (
    *("user", "human", "system", "developer", "tool", "function_call_output"),
    *("user-prompt", "system-prompt", "tool-return"),
)


class ObservedCall(Struct, frozen=True):
    """A call that the agent made or tried, or that the model asked for."""

    tool: str
    args: Any
    result: Any = None
    turn: int = 0
    source: Literal["live", "recorded", "stub", "blocked", "asked"] = "asked"
    shown_as: str | None = None  # the tool's name as the model saw it, if that differs
    asked: Any = None  # the arguments as the model wrote them, where it is known to have asked
    number: int = 0  # the call's number in the trace, if it was made

    def is_to(self, tool: str) -> bool:
        """Whether this is a call to the tool.

        An MCP call, "server/tool", also matches the tool's name alone.
        """
        tool, own = composed(tool), composed(self.tool)
        is_mcp_name = " " not in own and own.endswith(f"/{tool}")
        return is_mcp_name or tool in (own, self.shown_as and composed(self.shown_as))

    def describe(self) -> str:
        return f"{self.tool} {brief(self.args, 200)}"


class ObservedTurn(Struct, frozen=True):
    """One request to the model, and its answer."""

    number: int
    heard: str  # the last thing that the user had said
    said: str
    asked: list[ToolCall]


class Observation(Struct, frozen=True):
    """What a run did: all that an expectation or a `check` sees."""

    input: dict[str, Any]
    turns: list[ObservedTurn]
    calls: list[ObservedCall]
    said: list[str]  # the model's text, then the agent's own
    result: Any
    error: str | None
    failure: str | None  # the reason given to fail()
    ending: HowEnded

    def transcript(self) -> dict[str, Any]:
        """The run as a transcript for a judge to read."""
        steps: list[tuple[int, dict[str, Any]]] = []
        heard = ""
        for turn in self.turns:
            if turn.heard != heard:
                steps.append((turn.number, {"user_said": (heard := turn.heard)}))
            if turn.said:
                steps.append((turn.number, {"agent_said": turn.said}))
        for call in self.calls:
            step = {"agent_called": call.tool, "args": call.args}
            if call.source not in ("asked", "blocked"):
                step["result"] = call.result
            steps.append((call.turn, step))
        steps.sort(key=lambda step: step[0])
        outcome = {
            "returned": {"returned": _without_thoughts(self.result)},
            "raised": {"raised": self.error},
        }
        return {
            "input": self.input,
            "steps": [step for _, step in steps],
            "outcome": outcome.get(self.ending, "stopped here by the test, not by the agent"),
        }


def observe(
    trace: Trace,
    from_turn: int = 1,
    stopped: HowEnded | None = None,
    exchanges: list[Exchange] | None = None,
) -> Observation:
    """Read what a run did from its trace.

    `stopped` says why the run was cut short, if it was. Give `exchanges` if they are already read.
    """
    exchanges = exchanges_in(trace) if exchanges is None else exchanges
    asked, polls = [e.call for e in exchanges], {poll.n for e in exchanges for poll in e.polls}
    turns = [_turn(each) for each in exchanges if not each.call.parent]
    live = [turn for turn in turns if turn.number >= from_turn]
    end = trace.end
    error = end.error.summary if end and end.error else None
    whole = end is not None and end.status != "cancelled"
    ending = stopped or ("early" if not whole else "raised" if error else "returned")
    result = plain(end.result) if end and ending == "returned" else None
    # An agent may return the whole conversation, recorded turns and all.
    earlier = {turn.said for turn in turns if turn.number < from_turn}
    first = next((call for call in asked if call.kind == "http" and call.turn >= from_turn), None)
    earlier |= {text for _, text in earlier_turns(first and first.args.get("body"))}
    returned = _answers(_own_words(result), bool(end and end.stream))
    own = [text for text in returned if text not in earlier]
    return Observation(
        input=plain(trace.input.arguments) if trace.input else {},
        turns=live,
        calls=_with_asked(_made(trace, from_turn, polls), live),
        said=list(dict.fromkeys(filter(None, [*(turn.said for turn in live), *own]))),
        result=result,
        error=error if ending == "raised" else None,
        failure=end.failure if end else None,
        ending=ending,
    )


def _turn(exchange: Exchange) -> ObservedTurn:
    call, reply = exchange.call, exchange.reply
    if call.kind != "http":
        result = _without_thoughts(plain(call.result), is_message=True, inline=False)
        return ObservedTurn(call.turn, "", "\n".join(_answers(result, bool(call.stream))), [])
    heard = last_user_text(call.args.get("body"))
    return ObservedTurn(call.turn, heard, reply.text, reply.tool_calls)


def _made(trace: Trace, from_turn: int, polls: set[int]) -> list[ObservedCall]:
    """The calls that the agent made, without the HTTP inside its tools."""
    tools = {call.n for call in trace.calls if call.kind in ("tool", "mcp")}
    return [
        ObservedCall(c.name, plain(c.args), plain(c.result), c.turn, c.source, number=c.n)
        for c in trace.calls
        if max(c.turn, 1) >= from_turn
        and c.effect != "model"
        and c.n not in polls
        and not is_mcp_upkeep(c.kind, c.name)
        and (c.kind in ("tool", "mcp") or (c.kind == "http" and c.parent not in tools))
    ]


def _with_asked(made: list[ObservedCall], turns: list[ObservedTurn]) -> list[ObservedCall]:
    """Pair calls with the model's requests for them, and add the requests that had no call."""
    calls, unpaired = list(made), defaultdict[int, list[int]](list)
    for index, call in enumerate(made):
        unpaired[call.turn].append(index)
    asks = [(turn.number, ask) for turn in turns for ask in turn.asked]
    # A framework may convert the arguments, or show the model another name for the tool.
    for tests in ((_same_name, _same_args), (_same_name,), (_prefixed_name, _same_args)):
        waiting, asks = asks, []
        for turn, ask in waiting:
            fitting = (n for n in unpaired[turn] if all(test(ask, made[n]) for test in tests))
            if (n := next(fitting, None)) is None:
                asks.append((turn, ask))
            else:
                unpaired[turn].remove(n)
                shown_as = None if _same_name in tests else ask.name
                calls[n] = replace(made[n], shown_as=shown_as, asked=ask.arguments)
    calls += [
        ObservedCall(ask.name, ask.arguments, turn=turn, asked=ask.arguments) for turn, ask in asks
    ]
    return sorted(calls, key=lambda call: call.turn)


def _same_name(ask: ToolCall, call: ObservedCall) -> bool:
    return call.is_to(ask.name)


def _prefixed_name(ask: ToolCall, call: ObservedCall) -> bool:
    """Whether the model's name for the tool has a prefix, as crm_get_user for crm/get_user."""
    return bool(ask.arguments) and ask.name.endswith(call.tool.rpartition("/")[2])


def _same_args(ask: ToolCall, call: ObservedCall) -> bool:
    given, bound = ask.arguments, call.args
    return isinstance(given, dict) and isinstance(bound, dict) and given.items() <= bound.items()


def _own_words(value: Any) -> Any:
    """A result without the messages in it that the user, the prompt or a tool gave."""
    if isinstance(value, list):
        return [*map(_own_words, value)]
    if not isinstance(value, dict):
        return value
    is_message = not value.keys().isdisjoint(("content", "parts", "output"))
    kind = value.get("role") or value.get("type") or value.get("part_kind")
    if is_message and kind in _OTHER_SPEAKERS:
        return None
    return {key: _own_words(item) for key, item in value.items()}


def _answers(value: Any, streamed: bool) -> list[str]:
    """The texts in a value, without thinking. A stream's tags may be split between chunks."""
    if streamed and isinstance(value, list):
        value = "".join(texts_in(_without_thoughts(value, inline=False)))
    return list(texts_in(_without_thoughts(value)))


def _without_thoughts(value: Any, *, is_message: bool = False, inline: bool = True) -> Any:
    if isinstance(value, list):
        return [_without_thoughts(item, is_message=is_message, inline=inline) for item in value]
    if not isinstance(value, dict):
        return without_thinking(value) if inline and isinstance(value, str) else value
    kind = value.get("type") or value.get("part_kind")
    if kind in THINKING or value.get("thought") is True:
        return None
    fields = _THINKING_FIELDS + _THINKING_IN_A_MESSAGE * (is_message or "role" in value)
    return {
        key: _without_thoughts(item, is_message=is_message, inline=inline)
        for key, item in value.items()
        if key not in fields
    }


def texts_in(value: Any) -> Iterator[str]:
    """Each string and number in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield str(value)
