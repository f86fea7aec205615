"""Writes an imported run as a trace, and reads one back so that later spans can join it."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw

from dejarun.importing.runs import Run
from dejarun.importing.turns import ToolUse, Turn
from dejarun.providers import last_user_text, read_reply
from dejarun.providers.wire import string
from dejarun.redaction.redactor import Redactor
from dejarun.trace.codec import values
from dejarun.trace.codec.decoding import decode
from dejarun.trace.events import (
    FORMAT,
    Call,
    End,
    Header,
    Imported,
    Input,
    Raised,
    Tags,
    Trace,
    response_text,
)
from dejarun.trace.sinks import MemorySink
from dejarun.trace.writer import TraceWriter

_JSON = [("content-type", "application/json")]


def as_trace(run: Run, run_id: str, at: datetime, redactor: Redactor) -> bytes:
    """The trace's lines, redacted in memory. Raises TooLarge."""
    writer = TraceWriter(sink := MemorySink(), redactor)
    (fidelity, missing), calls = run.assess(), run.model_calls
    request = calls[0].request if calls else {}
    header = Header(
        FORMAT,
        run_id,
        agent := redactor.text(run.agent),
        datetime.fromtimestamp(run.start / 1e9, UTC) if run.start else at,
        model=redactor.text(string(request.get("model"))) or None,
        redaction=redactor.rules.describe(),
        imported=Imported(run.source, at, fidelity, redactor.value(missing)),
    )
    writer.write(header)
    arguments: Any = writer.input({"message": last_user_text(request)})
    writer.write(Input(agent, arguments))
    count = 0
    for count, call in enumerate(_calls(run, writer), 1):
        call.n = count
        writer.write(call)
    labels = {"source_id": run.trace, "conversation": run.conversation}
    tags = redactor.value({name: label for name, label in labels.items() if label})
    end = End("failed" if run.error else "ok", count, ms=run.ms, tags=tags)
    end.failure = run.error and redactor.text(run.error)
    if calls and not run.error:
        end.result = writer.tree(read_reply(calls[-1].response).text)
    writer.write(Tags(tags))
    writer.write(end, last=True)
    writer.look_back(last=True)
    return sink.read()


def _calls(run: Run, writer: TraceWriter) -> Iterator[Call]:
    def payload(value: Any) -> Raw:
        return writer.payload(values.dump_parsed(value))

    def raised(error: str | None) -> Raised | None:
        return writer.raised(Raised("Exception", "builtins", error)) if error else None

    number = 0
    for turn in run.turns:
        if turn.path:
            number += 1
            asked = {"method": "POST", "url": turn.path, "body": turn.request}
            args = writer.model_request(values.dump_parsed(asked), "body")
            call = Call(0, "http", f"POST {turn.path}", "model", args, ms=turn.ms, turn=number)
            if turn.response is None:
                call.error = raised(turn.error)
            else:
                call.result, call.usage = writer.response(200, _JSON, turn.response), turn.usage
            call.request = {"url": turn.path, "spans": turn.spans, "start": str(turn.start)}
            yield call
        for use in turn.tools:
            name = writer.redactor.text(use.name)
            arguments = (
                use.arguments if isinstance(use.arguments, dict) else {"input": use.arguments}
            )
            call = Call(0, "tool", name, "write", payload(arguments), ms=use.ms, turn=number)
            call.result, call.error = payload(use.result), raised(use.error)
            call.request = {"spans": use.spans} if use.spans else None
            yield call


def spans_of(call: Call) -> list[str]:
    """The ids of the spans that an imported call came from."""
    return list((call.request or {}).get("spans", ()))


def turns_in(trace: Trace) -> list[Turn]:
    """The turns of an imported trace, with their stand-ins."""
    turns: list[Turn] = []
    for call in trace.calls:
        error = call.error.message if call.error else None
        if call.effect == "model":
            start = string((call.request or {}).get("start"))
            request = call.args["url"], decode(call.args["body"]), response_text(call) or None
            turns.append(Turn(spans_of(call), int(start), call.ms, *request, error, call.usage))
            continue
        turns = turns or [Turn(spans_of(call), 0, path="")]
        outcome = decode(call.result), error, call.ms, spans_of(call)
        turns[-1].tools.append(ToolUse("", call.name, decode(call.args), *outcome))
    return turns
