"""Turns what a run does into trace events. A failure here never reaches the agent."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Raw

from dejarun.boundary.core.backlog import Backlog
from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.core.header import make_header
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.boundary.core.messages import CallData, Ending
from dejarun.redaction.redactor import Redactor
from dejarun.trace import sizes
from dejarun.trace.events import Begin, Call, End, Header, Input, Tags
from dejarun.trace.reader import MAX_FILE_BYTES
from dejarun.trace.rewrite import redact_line
from dejarun.trace.sinks import MemorySink, NullSink, Sink
from dejarun.trace.writer import TooLarge, TraceWriter

logger = logging.getLogger("dejarun")
_logged: set[str] = set()
_MOST_DEFERRED = 4 * 2**20  # past this, a held run is redacted after all, and so gets smaller
_LONG = 16 * 2**10  # bytes; more is not redacted on an event loop
_LARGEST = MAX_FILE_BYTES - 2**20  # leaves room for the end line, and for marks


class _Writer(TraceWriter):
    def check_items(self, end: End) -> None:
        """A trace that the reader would refuse must not pass for whole."""
        last, most = msgspec.json.encode(end), sizes.MAX_TRACE_ITEMS
        if self._size + len(last) > most and sizes.holds_over(self.sink.read() + last, most):
            raise sizes.OverLimit(f"the trace holds over {most:,} items")


class Recorder:
    """Writes one run's trace.

    The header waits for the first event, so that a block learns its agent first. A `held` run,
    which sampling did not choose, stays in memory and unredacted until it fails or is kept.
    """

    def __init__(
        self,
        open_sink: Callable[[Header], Sink],
        redactor: Redactor,
        *,
        run_id: str,
        started: datetime,
        max_bytes: int,
        origin: str | None = None,
        held: bool = False,
        spares_loop: bool = False,
    ) -> None:
        self.problem: str | None = None
        self.agent: Agent | None = None
        self.header: Header | None = None
        self._open_sink, self.redactor = open_sink, redactor
        self._max_bytes, self._requests = min(max_bytes, _LARGEST), sizes.Requests()
        self._id, self._started, self._origin = run_id, started, origin
        self._writer: _Writer | None = None
        self._stopped = self._is_closed = False
        self._calls = 0
        self._tags: dict[str, str] = {}
        self._began = perf_counter()
        self._held = held
        self._deferred: list[tuple[Callable[..., None], tuple[Any, ...]]] | None = None
        self._deferred_bytes = 0
        if held:
            self._deferred = []
        self._withholds_calls = False
        self._backlog, self._spares_loop = Backlog(), spares_loop
        self._outcome: tuple[Ending, End] | None = None  # with its fields, redacted ahead

    def text(self) -> str:
        """Of a trace that was written to memory."""
        sink = self._writer.sink if self._writer else None
        return sink.read().decode() if isinstance(sink, MemorySink) else ""

    def incomplete(self, problem: str) -> None:
        self.problem = self.problem or problem
        if problem not in _logged and len(_logged) < 1000:
            _logged.add(problem)
            logger.warning("trace %s is incomplete and will not replay: %s", self._id, problem)

    def _attempt(self, step: Callable[..., None], *args: Any, size: int = 0) -> None:
        if self._deferred is not None:
            self._deferred.append((step, args))
            self._deferred_bytes += size + 1000  # for the objects around it
            if self._deferred_bytes > _MOST_DEFERRED:
                self._catch_up()
        elif self._backlog.emptied or (size > _LONG and self._spares_loop and running_asyncio()):
            self._backlog.add(partial(self._take, step, args), size)
        else:
            self._take(step, args)

    def _take(self, step: Callable[..., None], args: tuple[Any, ...]) -> None:
        if not self._stopped:
            try:
                return step(self._writer or self._start(), *args)
            except Exception as error:
                self._stopped = True
                is_limit = isinstance(error, TooLarge | sizes.OverLimit)
                reason = error if is_limit else getattr(error, "strerror", None)
                self.incomplete(f"it could not be written ({reason or type(error).__name__})")
        if self._writer and not self._is_closed:
            self._only_read(self._writer, step, args)
        return None

    def _only_read(self, writer: _Writer, step: Callable[..., None], args: tuple[Any, ...]) -> None:
        """What is no longer written may still show that something written is a password."""
        calls = self._calls
        with suppress(Exception):
            step(_Writer(NullSink(), self.redactor, _LARGEST), *args)
        self._calls = calls
        with suppress(Exception):
            writer.look_back()

    def settled(self) -> Redactor:
        """The redactor, once no other thread is using it."""
        self._backlog.wait()
        return self.redactor

    async def catch_up_async(self) -> None:
        if (emptied := self._backlog.emptied) and (asyncio := running_asyncio()):
            await asyncio.wrap_future(emptied)

    def _start(self) -> TraceWriter:
        rules = self.redactor.rules
        self.header = make_header(self._id, self._started, self.agent, rules, self._origin)
        sink = MemorySink() if self._held else self._open_sink(self.header)
        self._writer = _Writer(sink, self.redactor, self._max_bytes)
        self._writer.write(self.header, last=True)
        return self._writer

    def _catch_up(self) -> None:
        steps, self._deferred = self._deferred or [], None
        for index, (step, args) in enumerate(steps):
            self._attempt(step, *args, size=0 if index else self._deferred_bytes)

    def keep(self) -> None:
        """Write what was held back, and the rest as it comes."""
        if not self._held:
            return
        self._backlog.wait()
        self._held = False
        if self._writer:
            was_stopped, self._stopped = self._stopped, False
            self._attempt(self._move_to_sink)
            self._stopped |= was_stopped
        self._catch_up()

    def _move_to_sink(self, writer: TraceWriter) -> None:
        if writer is self._writer and self.header:
            data, writer.sink = writer.sink.read(), self._open_sink(self.header)
            writer.sink.append(data)

    def withhold_calls(self, why: str) -> None:
        """Some may be another run's, so at the end all of them are taken out."""
        self.incomplete(why)
        self._withholds_calls = True

    def _cut_calls(self, writer: TraceWriter) -> None:
        lines = writer.sink.read().splitlines(keepends=True)
        inputs = (at for at, line in enumerate(lines) if line.startswith(b'{"type":"input"'))
        writer.sink.replace(b"".join(lines[: next(inputs, 0) + 1]))

    def input(self, given: Input) -> None:
        self._attempt(self._write_input, given, size=_size_of(given.arguments))

    def _write_input(self, writer: TraceWriter, given: Input) -> None:
        writer.write(msgspec.structs.replace(given, arguments=writer.input(given.arguments)))

    def tags(self, labels: dict[str, str]) -> None:
        self._attempt(self._write_tags, labels)

    def _write_tags(self, writer: TraceWriter, labels: dict[str, str]) -> None:
        labels = writer.redactor.value(labels)
        self._tags |= labels
        writer.write(Tags(labels))

    def call_began(self, call: CallData) -> None:
        if call.request.problem:
            remedy = "" if call.request.kind in ("http", "mcp") else "; use ignore= for it"
            self._spoiled_by(call, f"{call.request.problem}{remedy}")
        self._attempt(self._write_begin, call, size=len(call.request.args))

    def _spoiled_by(self, call: CallData, problem: str) -> None:
        self._backlog.wait()
        self.incomplete(f"{self._name(call)}: {problem}")

    def _write_begin(self, writer: TraceWriter, call: CallData) -> None:
        request, redactor = call.request, writer.redactor
        if request.effect == "model":
            if request.kind == "http":
                redactor.learn_headers(request.headers or ())
                call.logged_request = {"url": redactor.address(request.url or "")}
                args = request.tree()
                asked = args["body"] = writer.share_messages(args.get("body"))
            else:
                asked = args = writer.share_messages(request.tree())
            if isinstance(asked, dict) and "$shared" in asked:
                self._requests.add(asked["$shared"], len(request.args))
            call.logged_args = writer.tree(args)
        else:
            if request.kind == "http":
                headers = redactor.headers(request.headers or ())
                call.logged_request = {
                    "url": redactor.address(request.url or ""),
                    "headers": headers,
                }
            elif request.whereabouts:
                call.logged_request = redactor.value(request.whereabouts)
            call.logged_args = writer.payload(request.args)
        if request.effect in ("write", "model") and call.is_live:
            shown = call.logged_args if request.effect == "write" else None
            writer.write(Begin(call.n, request.kind, self._name(call), request.effect, shown))

    def _name(self, call: CallData) -> str:
        name = call.request.name
        return self.redactor.address(name) if call.request.kind == "http" else name

    def call_ended(self, call: CallData, ending: Ending, until: int) -> None:
        if ending.problem:
            self._spoiled_by(call, ending.problem)
        ms = int((perf_counter() - call.began) * 1e5) / 100
        self._attempt(self._write_call, call, ending, until, ms, size=_size(ending))

    def _write_call(
        self, writer: TraceWriter, call: CallData, ending: Ending, until: int, ms: float
    ) -> None:
        line = self._line(call, until)
        line.ms = ms
        line.result = _result(writer, ending)
        line.error = ending.error and writer.raised(ending.error)
        line.stream, line.returns = ending.stream, ending.returns
        line.usage, line.classes = ending.usage, ending.classes
        if ending.returned:
            line.returned = writer.payload(ending.returned)
        if ending.sets:
            line.sets, line.sets_order = writer.redactor.value(ending.sets), self._calls + 1
        writer.write(line)
        self._calls += 1

    def call_replayed(
        self, call: CallData, recorded: Call, inside: Sequence[Call], until: int
    ) -> None:
        """`inside` are its recorded descendants, numbered to follow it."""
        self._attempt(self._write_replayed, call, recorded, inside, until)

    def _write_replayed(
        self,
        writer: TraceWriter,
        call: CallData,
        recorded: Call,
        inside: Sequence[Call],
        until: int,
    ) -> None:
        line = self._line(call, until)
        for field in ("result", "error", "stream", "returns", "usage", "sets", "classes", "ms"):
            setattr(line, field, getattr(recorded, field))
        line.sets_order, line.returned = recorded.sets_order, recorded.returned
        line.borrowed = recorded.borrowed
        numbers = {old.n: call.n + offset for offset, old in enumerate([recorded, *inside])}
        for old in inside:
            place = {"n": numbers[old.n], "parent": numbers[old.parent], "turn": call.turn}
            self._copy(writer, msgspec.structs.replace(old, **place, until=0, source="recorded"))
        self._copy(writer, line)
        self._calls += 1 + len(inside)

    def _copy(self, writer: TraceWriter, line: Call) -> None:
        if self.redactor.has_older_text:
            writer.write(Raw(redact_line(msgspec.json.encode(line), self.redactor)))
        else:
            writer.write(line)

    def _line(self, call: CallData, until: int) -> Call:
        request, tool = call.request, call.request.tool
        line = Call(
            call.n,
            request.kind,
            self._name(call),
            request.effect,
            call.logged_args,
            until=until if until > call.n else 0,
            turn=call.turn,
            lane=call.lane,
            parent=call.parent.n if call.parent else 0,
            attempt=call.attempt,
            failure=call.failure and self.redactor.text(call.failure),
            source=call.answer.source if call.answer else "blocked",
            request=call.logged_request,
        )
        if tool and self.header:
            line.target = tool.target
            if self.header.tools.get(tool.name) != tool.hash:
                line.schema = tool.hash
        return line

    def prepare_end(self, outcome: Ending, failure: str | None) -> None:
        """The long part of `close`, which an async agent can then await."""
        if _has_failed(outcome, failure):
            self.keep()
        if not (self._held or (self._outcome and self._outcome[0] is outcome)):
            self._outcome = outcome, End("ok", 0)
            self._attempt(self._fill_end, self._outcome[1], outcome, size=_size(outcome))

    def close(self, outcome: Ending, failure: str | None) -> None:
        if outcome.problem:
            self.incomplete(f"the agent's result: {outcome.problem}")
        self.prepare_end(outcome, failure)
        self._backlog.wait()
        if self._held or not self._outcome:
            self.abandon()
            return
        end, failed = self._outcome[1], _has_failed(outcome, failure)
        end.status = "failed" if failed else "cancelled" if outcome.cancelled else "ok"
        end.calls = 0 if self._withholds_calls else self._calls
        end.stream, end.tags = outcome.stream, self._tags
        end.ms = round((perf_counter() - self._began) * 1000, 1)
        self._attempt(self._fill_failure, end, failure)
        self._attempt(_Writer.check_items, end)
        end.incomplete = self.problem
        # Even after a failure: the end line is small, and says why the trace stops short.
        self._stopped = self._writer is None
        if self._withholds_calls:
            self._attempt(self._cut_calls)
        self._attempt(lambda writer: writer.write(end, last=True))
        self._stopped = self._writer is None
        self._attempt(lambda writer: writer.sink.close())
        self._stopped = self._is_closed = True

    def _fill_end(self, writer: TraceWriter, end: End, outcome: Ending) -> None:
        end = end if writer is self._writer else End("ok", 0)
        end.error = outcome.error and writer.raised(outcome.error)
        end.result = _result(writer, outcome)
        end.returned = outcome.returned and writer.payload(outcome.returned)
        writer.look_back(last=True)

    def _fill_failure(self, writer: TraceWriter, end: End, failure: str | None) -> None:
        end.failure = failure and writer.redactor.text(failure)

    def abandon(self) -> None:
        """For a run that is not kept, and in a forked child, whose parent has the file."""
        self._stopped, self._held, self._writer = True, False, None
        self._deferred, self._backlog = None, Backlog()


def _has_failed(outcome: Ending, failure: str | None) -> bool:
    return failure is not None or (outcome.error is not None and not outcome.cancelled)


def _size(ending: Ending) -> int:
    if ending.result is not None:
        return len(ending.result)
    return _size_of(ending.response.body if ending.response else ending.chunks)


def _size_of(tree: Any) -> int:
    try:
        return len(tree if isinstance(tree, str) else msgspec.json.encode(tree))
    except Exception:  # writing it will say why
        return 0


def _result(writer: TraceWriter, ending: Ending) -> Raw | None:
    if ending.result is not None:
        return writer.payload(ending.result)
    if ending.response is not None:
        response = ending.response
        return writer.response(response.status, response.headers, response.body)
    return None if ending.chunks is None else writer.chunks(ending.chunks)
