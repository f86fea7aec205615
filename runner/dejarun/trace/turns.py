"""A trace's model turns: what the model answered in each."""

from functools import lru_cache

from dejarun.providers import Reply, ToolCall, read_reply
from dejarun.providers.wire import obj
from dejarun.trace.events import Call, Trace, response_text

# Hand-offs and structured answers, which frameworks present to the model as tools.
_RUN_NO_TOOL = ("transfer_to_", "final_result", "set_model_response")
_read = lru_cache(maxsize=32)(read_reply)  # one verdict asks for an answer a dozen times


def is_poll(call: Call, response_id: str) -> bool:
    """Whether this call fetches the response to a background request."""
    is_get = call.kind == "http" and call.name.startswith("GET ")
    return is_get and call.name.rstrip("/").endswith(f"/{response_id}")


def polls_of(call: Call, trace: Trace) -> list[Call]:
    """The later calls that fetched the answer to this one, if it was a background request."""
    pending = _read(response_text(call)).pending
    return [each for each in trace.calls if pending and each.n > call.n and is_poll(each, pending)]


def reply_to(call: Call, trace: Trace) -> Reply:
    """The answer to an HTTP model call. It is shared, so callers leave it unchanged.

    It is still `pending` if the agent never fetched it.
    """
    reply = _read(response_text(call))
    for poll in polls_of(call, trace) if reply.pending else ():
        if poll.result and poll.result["status"] < 300:
            reply = _read(response_text(poll))
    return reply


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
    """The model had to call it, and either heard no more of it, or ended the run with it."""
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
