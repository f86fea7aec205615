"""Puts the records of one trace together as a run: its turns, its tools and its outcome."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from dejarun.importing.conventions import Kind, View, under, views_of
from dejarun.importing.records import Damage, Event, Record, Score, Span, score
from dejarun.importing.turns import CHAT, ToolUse, Turn, fill, set_answer
from dejarun.providers import read_reply
from dejarun.providers.rebuild import CUT, no_definition
from dejarun.providers.wire import Object, as_text, nested, obj, string

NO_ROOT = "the root span, and so the run's outcome"
NO_CONTENT = (
    "the messages of a request. To capture them, set "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental, or turn on your SDK's own option"
)
NO_MODEL_CALL = "model calls. Instrument the model's client too, and turn content capture on"
_KINDS: tuple[Kind, ...] = ("tool", "embedding", "model")  # in order of precedence
_PARTICULAR = re.compile(r"[\W_]*\b[\w-]*\d{3}[\w-]*|[\W_]*[0-9a-f-]{32,}")

Fidelity = Literal["exact", "rebuilt", "unusable"]


class Run(Struct):
    """An imported run, before it is redacted."""

    trace: str
    source: str
    agent: str
    start: int
    ms: float
    error: str | None
    turns: list[Turn]
    conversation: str = ""
    missing: list[str] = []

    @property
    def model_calls(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.path]

    def assess(self) -> tuple[Fidelity, list[str]]:
        """How faithful its requests are, and what they lack, gravest first."""
        calls = self.model_calls
        missing = [*dict.fromkeys(self.missing + [what for t in calls for what in t.missing])]
        if not calls:
            return "unusable", [NO_MODEL_CALL, *missing]
        if any(turn.path == CHAT and not turn.request.get("messages") for turn in calls):
            causes = [what for what in missing if what.startswith(("content", "messages", "a rec"))]
            return "unusable", causes or [NO_CONTENT]
        return "rebuilt" if missing else "exact", missing


class _Step(Struct):
    """A span, with its views under each convention."""

    span: Span
    views: list[View]
    kind: Kind

    def said(self, field: str) -> Any:
        return next((v for view in self.views if (v := getattr(view, field)) is not None), None)


def assemble(records: Sequence[Record]) -> tuple[Run | None, list[Score]]:
    """Build a run and its scores from one trace's records.

    The run is None if no span is an agent's, as in a web service's other traces.
    """
    scores = [record for record in records if isinstance(record, Score)]
    events: dict[str, list[Event]] = defaultdict(list)
    for event in _distinct(record for record in records if isinstance(record, Event)):
        if event.name == "gen_ai.evaluation.result":
            scores.append(_evaluation(event))
        else:
            events[event.span].append(event)
    steps: dict[str, _Step] = {}
    for span in _joined(record for record in records if isinstance(record, Span)):
        views = views_of(span, events.get(span.id, ()))
        kinds = {view.kind for view in views}
        steps[span.id] = _Step(span, views, next((k for k in _KINDS if k in kinds), "other"))
        scores += (each for view in views for each in view.scores)
    if not any(step.views and step.kind != "embedding" for step in steps.values()):
        return None, scores
    turns = _turns(_model_calls(steps))
    _attach_tools(turns, steps)
    run = _outline(steps, turns)
    run.missing += (f"a record at {r.place}" for r in records if isinstance(r, Damage))
    if events.keys() - steps.keys():
        run.missing.append("spans whose log records came without them")
    return run, scores


def _distinct(events: Iterable[Event]) -> list[Event]:
    """Sort events by time and drop repeats, which an exporter sends when it tries again."""
    unique = {as_text(structs.astuple(e)) if e.at else id(e): e for e in events}
    return sorted(unique.values(), key=lambda event: event.at)


def _evaluation(event: Event) -> Score:
    found = under(event.attributes, "gen_ai.evaluation.")
    values, comment = (found.get("score.value"), found.get("score.label")), found.get("explanation")
    return score(event.trace, event.span, found.get("name"), *values, comment=comment)


def _joined(spans: Iterable[Span]) -> list[Span]:
    """Join the parts of each span, and sort the spans by their start.

    LangSmith sends a span's start and its end separately.
    """
    by_id: dict[str, Span] = {}
    for span in spans:
        if known := by_id.get(span.id):
            kept = {k: getattr(known, k) for k in span.__struct_fields__ if not getattr(span, k)}
            span = structs.replace(
                span, **kept | {"attributes": known.attributes | span.attributes}
            )
        by_id[span.id] = span
    return sorted(by_id.values(), key=lambda span: (span.start, span.end))


def _ancestors(step: _Step, steps: dict[str, _Step]) -> Iterator[_Step]:
    seen = {step.span.id}
    while step.span.parent in steps and step.span.parent not in seen:
        seen.add(step.span.parent)
        yield (step := steps[step.span.parent])


def _holder(step: _Step, steps: dict[str, _Step]) -> _Step | None:
    """The nearest model or tool span around this one."""
    return next((each for each in _ancestors(step, steps) if each.kind in ("model", "tool")), None)


def _model_calls(steps: dict[str, _Step]) -> list[list[_Step]]:
    """Group the spans by model call, since several instrumentations may each wrap one call."""
    models = [step for step in steps.values() if step.kind == "model"]
    outer = {m.span.id: h for m in models if (h := _holder(m, steps)) and h.kind == "model"}
    inner: dict[str, int] = defaultdict(int)
    for holder in outer.values():
        inner[holder.span.id] += 1
    groups: list[list[_Step]] = []
    for step in (each for each in models if each.span.id not in inner):
        group = [step]
        # A span that holds several calls is a loop around them.
        while (around := outer.pop(group[-1].span.id, None)) and inner[around.span.id] == 1:
            group.append(around)
        groups.append(group)
    return groups


def _turns(groups: list[list[_Step]]) -> list[Turn]:
    """One turn for each model call, with duplicates merged.

    Two instrumentations that share no context give a call two spans side by side.
    """
    turns: list[Turn] = []
    under_way: list[tuple[Span, int]] = []
    for group in groups:
        span, turn = group[0].span, _turn(group)
        under_way = [(other, at) for other, at in under_way if other.end > span.start]
        around = (
            at for other, at in under_way if other.end >= span.end and other.name != span.name
        )
        twin = next((at for at in around if _is_one_call(turns[at], turn)), None)
        if twin is None:
            under_way.append((span, len(turns)))
            turns.append(turn)
        else:
            fuller = min(turns[twin], turn, key=lambda each: (not each.messages, len(each.missing)))
            fuller.spans, turns[twin] = turns[twin].spans + turn.spans, fuller
    return turns


def _is_one_call(one: Turn, other: Turn) -> bool:
    def gist(turn: Turn) -> object:
        reply = read_reply(turn.response)
        said = [message["content"] for message in turn.messages if message["role"] == "user"]
        return said, reply.text, [(ask.name, ask.arguments) for ask in reply.tool_calls]

    return not (one.messages and other.messages) or gist(one) == gist(other)


def _ms(span: Span) -> float:
    return round(max(span.end - span.start, 0) / 1e6, 2) if span.start else 0.0


def _turn(group: list[_Step]) -> Turn:
    span = group[0].span
    turn = Turn([step.span.id for step in group], span.start, _ms(span), error=span.error)
    fill(turn, [view for step in group for view in step.views])
    if turn.missing and any(step.span.dropped for step in group):
        turn.missing.append(
            "attributes that the exporter dropped (raise OTEL_ATTRIBUTE_COUNT_LIMIT)"
        )
    return turn


def _attach_tools(turns: list[Turn], steps: dict[str, _Step]) -> None:
    """Give each turn its tool calls, in the order of the model's answer, not of their starts."""
    spare = [step for step in steps.values() if step.kind == "tool"]
    results = [_results_in(turn.messages) for turn in turns]
    for at, turn in enumerate(turns):
        _continue(turn, turns[at - 1] if at else Turn([], 0))
        if turn.response is None and not turn.error:
            _answer_from(turn, turns[at + 1 : at + 2])
        for ask in read_reply(turn.response).tool_calls:
            if ask.hosted:
                continue
            use = ToolUse(ask.id, ask.name, ask.arguments)
            if step := _span_of(use, turn, spare):
                spare.remove(step)
                _take_outcome(use, step)
            keys = (use.id if not use.id.startswith("unnamed") else None, _signature(use))
            later = (results[n] for n in range(at + 1, len(turns)))
            use.result = next((each[k] for each in later for k in keys if k in each), use.result)
            turn.tools.append(use)
        _name_absent_tools(turn)
    for step in spare:  # tools that the agent called by itself, or that no answer shows
        holder = _holder(step, steps)
        name = _tool_name(step)
        is_twin = holder and holder.kind == "tool" and _tool_name(holder) == name
        if name and not is_twin and not any(view.name == "" for view in step.views):
            _take_outcome(use := ToolUse("", name, nested(step.said("input")) or {}), step)
            if not turns or turns[0].start > step.span.start:
                turns.insert(0, Turn([step.span.id], step.span.start, path=""))
            [turn for turn in turns if turn.start <= step.span.start][-1].tools.append(use)


def _signature(use: ToolUse) -> str:
    return f"{use.name}({as_text(use.arguments)})"


def _results_in(messages: list[Object]) -> dict[str | None, str]:
    """Map each call's id and signature to the result that a request shows the model."""
    found: dict[str | None, str] = {}
    signatures = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], nested(call["function"]["arguments"])
            signatures[call["id"]] = _signature(ToolUse("", name, arguments))
        if message["role"] == "tool" and (call_id := message["tool_call_id"]):
            found[call_id] = found[signatures.get(call_id, call_id)] = message["content"]
    return found


def _tool_name(step: _Step) -> str:
    return string(step.said("name")) or step.span.name.removeprefix("execute_tool ")


def _span_of(use: ToolUse, turn: Turn, spare: list[_Step]) -> _Step | None:
    later = [step for step in spare if step.span.start >= turn.start]
    named = [step for step in later if _tool_name(step) == use.name]
    fitting = [step for step in later if use.id and step.said("call_id") == use.id]
    fitting += (step for step in named if nested(step.said("input")) == use.arguments)
    return next(iter(fitting + named), None)


def _take_outcome(use: ToolUse, step: _Step) -> None:
    use.result, use.error = nested(step.said("output")), step.span.error
    use.ms, use.spans = _ms(step.span), [step.span.id]


def _continue(turn: Turn, before: Turn) -> None:
    """Complete a request that was logged without its history, from the turn before it."""
    if not turn.missing or turn.path != CHAT:
        return
    own, asked = turn.messages, {use.id for use in before.tools}
    history = [*before.messages, before.answer] if before.messages and before.answer else []
    if history and asked and not own and all(use.result is not None for use in before.tools):
        own = [
            {"role": "tool", "tool_call_id": use.id, "content": as_text(use.result)}
            for use in before.tools
        ]
    said = [message for message in own if message["role"] != "system"]
    if not said or said[0]["role"] != "tool":
        return
    if history and said[0]["tool_call_id"] in asked:
        turn.messages = turn.request["messages"] = history + said
        turn.missing.append("a request's earlier messages (those of the turn before are used)")
    else:  # no provider accepts a tool result without its call
        turn.messages = turn.request["messages"] = []
        turn.missing.append("messages that came before a tool's result")


def _answer_from(turn: Turn, following: list[Turn]) -> None:
    """Take an answer that was not logged from the next request, which repeats it."""
    messages, count = following[0].messages if following else [], len(turn.messages)
    if count and messages[:count] == turn.messages and len(messages) > count:
        set_answer(turn, messages[count])
    elif CUT not in turn.missing:
        turn.missing.append("an answer of the model")


def _name_absent_tools(turn: Turn) -> None:
    if turn.missing and turn.path == CHAT:
        declared = {obj(tool.get("function")).get("name") for tool in turn.request.get("tools", ())}
        absent = (use.name for use in turn.tools if use.name not in declared)
        turn.missing += map(no_definition, absent)


def _outline(steps: dict[str, _Step], turns: list[Turn]) -> Run:
    titles = [string(step.span.attributes.get("langfuse.trace.name")) for step in steps.values()]
    steps = {id: step for id, step in steps.items() if id != "trace"}  # Langfuse's row is no span
    tops = [step for step in steps.values() if step.span.parent not in steps] or [*steps.values()]
    roots = [step for step in tops if step.span.is_root]
    root = max(roots or tops, key=lambda step: step.span.end or step.span.start)
    is_rooted = bool(roots) or (len(tops) == 1 and root.kind == "other")
    spans = [step.span for step in steps.values()]
    start = min((span.start for span in spans if span.start), default=0)
    service = "" if root.span.service.startswith("unknown_service") else root.span.service
    agents = (string(step.said("agent")) for step in steps.values())
    names = [*agents, service, *titles, root.span.name]
    conversations = (step.said("conversation") for step in steps.values())
    return Run(
        root.span.trace,
        root.span.source,
        next(filter(None, (_PARTICULAR.sub("", name).strip() for name in names)), "agent"),
        start,
        _ms(structs.replace(root.span, start=start, end=max(span.end for span in spans))),
        root.span.error if is_rooted else None,
        turns,
        str(next(filter(None, conversations), "")),
        [] if is_rooted else [NO_ROOT],
    )
