"""Turns what a run does into trace events. A failure here never reaches the agent."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Raw

from dejarun.boundary.core.backlog import Backlog
from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.core.header import make_header
from dejarun.boundary.core.lanes import running_asyncio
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
        run_id: str,
        max_bytes: int,
        *,
        origin: str | None = None,
        held: bool = False,
        spares_loop: bool = False,
    ) -> None:
        self.problem: str | None = None
        self.agent: Agent | None = None
        self.header: Header | None = None
        self._open_sink, self.redactor = open_sink, redactor
        self._max_bytes, self._requests = min(max_bytes, _LARGEST), sizes.Requests()
        now = datetime.now(UTC)
        started = now.replace(microsecond=now.microsecond // 1000 * 1000)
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
        self._outcome: tuple[OpenCall, End] | None = None  # with its fields, redacted ahead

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

    def call_began(self, call: OpenCall) -> None:
        if call.problem:
            remedy = "" if call.kind in ("http", "mcp") else "; use ignore= for it"
            self._spoiled_by(call, f"{call.problem}{remedy}")
        self._attempt(self._write_begin, call, size=len(call.args))

    def _spoiled_by(self, call: OpenCall, problem: str) -> None:
        self._backlog.wait()
        self.incomplete(f"{self._name(call)}: {problem}")

    def _write_begin(self, writer: TraceWriter, call: OpenCall) -> None:
        redactor = writer.redactor
        if call.effect == "model":
            if call.kind == "http":
                redactor.learn_headers(call.headers or ())
                call.logged_request = {"url": redactor.address(call.url or "")}
                args = call.tree()
                asked = args["body"] = writer.share_messages(args.get("body"))
            else:
                asked = args = writer.share_messages(call.tree())
            if isinstance(asked, dict) and "$shared" in asked:
                self._requests.add(asked["$shared"], len(call.args))
            call.logged_args = writer.tree(args)
        else:
            if call.kind == "http":
                headers = redactor.headers(call.headers or ())
                call.logged_request = {
                    "url": redactor.address(call.url or ""),
                    "headers": headers,
                }
            elif call.whereabouts:
                call.logged_request = redactor.value(call.whereabouts)
            call.logged_args = writer.payload(call.args)
        if call.effect in ("write", "model") and call.is_live:
            shown = call.logged_args if call.effect == "write" else None
            writer.write(Begin(call.n, call.kind, self._name(call), call.effect, shown))

    def _name(self, call: OpenCall) -> str:
        name = call.name
        return self.redactor.address(name) if call.kind == "http" else name

    def call_ended(self, call: OpenCall, until: int) -> None:
        if call.result_problem:
            self._spoiled_by(call, call.result_problem)
        ms = int((perf_counter() - call.began) * 1e5) / 100
        self._attempt(self._write_call, call, until, ms, size=_size(call))

    def _write_call(self, writer: TraceWriter, call: OpenCall, until: int, ms: float) -> None:
        line = self._line(call, until)
        line.ms = ms
        line.result = _result(writer, call)
        line.error = call.error and writer.raised(call.error)
        line.stream, line.returns = call.stream, call.returns
        line.usage, line.classes = call.usage, call.classes or None
        if call.returned_value:
            line.returned = writer.payload(call.returned_value)
        if call.sets:
            line.sets, line.sets_order = writer.redactor.value(call.sets), self._calls + 1
        writer.write(line)
        self._calls += 1

    def call_replayed(
        self, call: OpenCall, recorded: Call, inside: Sequence[Call], until: int
    ) -> None:
        """`inside` are its recorded descendants, numbered to follow it."""
        self._attempt(self._write_replayed, call, recorded, inside, until)

    def _write_replayed(
        self,
        writer: TraceWriter,
        call: OpenCall,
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

    def _line(self, call: OpenCall, until: int) -> Call:
        tool = call.tool
        line = Call(
            call.n,
            call.kind,
            self._name(call),
            call.effect,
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

    def prepare_end(self, outcome: OpenCall, failure: str | None) -> None:
        """The long part of `close`, which an async agent can then await."""
        if _has_failed(outcome, failure):
            self.keep()
        if not (self._held or (self._outcome and self._outcome[0] is outcome)):
            self._outcome = outcome, End("ok", 0)
            self._attempt(self._fill_end, self._outcome[1], outcome, size=_size(outcome))

    def close(self, outcome: OpenCall, failure: str | None) -> None:
        if outcome.result_problem:
            self.incomplete(f"the agent's result: {outcome.result_problem}")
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

    def _fill_end(self, writer: TraceWriter, end: End, outcome: OpenCall) -> None:
        end = end if writer is self._writer else End("ok", 0)
        end.error = outcome.error and writer.raised(outcome.error)
        end.result = _result(writer, outcome)
        end.returned = outcome.returned_value and writer.payload(outcome.returned_value)
        writer.look_back(last=True)

    def _fill_failure(self, writer: TraceWriter, end: End, failure: str | None) -> None:
        end.failure = failure and writer.redactor.text(failure)

    def abandon(self) -> None:
        """For a run that is not kept, and in a forked child, whose parent has the file."""
        self._stopped, self._held, self._writer = True, False, None
        self._deferred, self._backlog = None, Backlog()


def _has_failed(outcome: OpenCall, failure: str | None) -> bool:
    return failure is not None or (outcome.error is not None and not outcome.cancelled)


def _size(call: OpenCall) -> int:
    if call.result is not None:
        return len(call.result)
    return _size_of(call.response.body if call.response else call.chunks)


def _size_of(tree: Any) -> int:
    try:
        return len(tree if isinstance(tree, str) else msgspec.json.encode(tree))
    except Exception:  # writing it will say why
        return 0


def _result(writer: TraceWriter, call: OpenCall) -> Raw | None:
    if call.result is not None:
        return writer.payload(call.result)
    if call.response is not None:
        response = call.response
        return writer.response(response.status, response.headers, response.body)
    return None if call.chunks is None else writer.chunks(call.chunks)
