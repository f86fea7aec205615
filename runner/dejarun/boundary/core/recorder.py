"""Turns what a run does into the lines of its trace. A failure here never reaches the agent."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.core.header import make_header
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.errors import raise_if_interrupted
from dejarun.redaction.redactor import Redactor
from dejarun.trace import backlog, sizes
from dejarun.trace.events import Begin, Call, End, Header, Input, Tags
from dejarun.trace.reader import MAX_FILE_BYTES
from dejarun.trace.sinks import FileSink, MemorySink, NullSink, Sink
from dejarun.trace.writer import LOOK_BACK_AT_ONCE, TooLarge, TraceWriter

Step = Callable[..., None]  # takes the writer, and then its own arguments

logger = logging.getLogger("dejarun")
_logged: set[str] = set()
_MOST_HELD = 4 * 2**20  # bytes kept in memory for a run that sampling did not choose
_LONG = 16 * 2**10  # bytes; more is not redacted on an event loop
_LARGEST = MAX_FILE_BYTES - 2**20  # leaves room for the end line, and for marks
_TOO_FAST = "the process made results faster than they could be redacted"
_UNSEEN = (
    "it holds no model call, and its run reached {} through a client that dejarun does not see; "
    'make that call inside a @dejarun.tool, with effect="model" if it asks a model'
)
# The fields that a replayed call's line takes from the recorded one.
_RECORDED = (
    "result", "error", "stream", "returns", "returned", "sends", "usage", "sets", "sets_order",
    "classes", "borrowed", "ms",
)  # fmt: skip


class Recorder:
    """Writes one run's trace. Its methods are called with the run's lock held.

    Each event is a step. A step is taken at once, unless it is long and an event loop would wait
    for it, or earlier steps are queued. The steps of a run that sampling did not choose are held
    in the queue until the run fails or writes.
    """

    def __init__(
        self,
        open_sink: Callable[[Header], Sink],
        redactor: Redactor,
        run_id: str,
        max_bytes: int,
        *,
        origin: str | None = None,
        chosen: bool = True,
        spares_loop: bool = False,
    ) -> None:
        self.problem: str | None = None
        self.unseen: set[str] = set()  # hosts it connected to outside any call, unhooked
        self.agent: Agent | None = None
        self.header: Header | None = None  # made at the first step, once a block knows its agent
        self.redactor, self.is_kept = redactor, chosen
        self._open_sink, self._max_bytes = open_sink, min(max_bytes, _LARGEST)
        self._id, self._origin, self._began = run_id, origin, perf_counter()
        self._started = datetime.now(UTC)
        self._queue, self._is_held = backlog.Queue(self._id), not chosen
        self._spares_loop = spares_loop
        self._began_on_loop = bool(spares_loop and running_asyncio())
        self._writer: TraceWriter | None = None
        self._is_stopped = self._has_dropped = self._withholds_calls = False
        self._has_written = self.asked_model = self._is_closed = False
        self._is_wanted = True  # false once the file is to be deleted
        self._unbegun: OpenCall | None = None
        self._calls = 0
        self._tags: dict[str, str] = {}

    def text(self) -> str:
        """The trace, if it was written to memory."""
        sink = self._writer.sink if self._writer else None
        return sink.read().decode() if isinstance(sink, MemorySink) else ""

    def incomplete(self, problem: str) -> None:
        self.problem = self.problem or problem
        warn_once(problem, "trace %s is incomplete and will not replay: %s", self._id, problem)

    def withhold_calls(self, why: str) -> None:
        """Remove all calls from the trace when it ends, since some may belong to another run."""
        self.incomplete(why)
        self._withholds_calls = True

    def keep(self) -> None:
        """Keep the trace, though sampling did not choose it."""
        self.is_kept = True
        self._release()

    def drain(self) -> None:
        """Take the queued steps now, on this thread."""
        if not self._is_held:
            self._queue.drain()

    def then(self, action: Callable[[], None]) -> None:
        """Run an action once the closed run's trace is complete. The action must not raise."""
        if self._queue.steps:
            self._queue.add(action, 0)
            self._queue.drain_aside()
        else:
            action()

    def abandon(self) -> None:
        """Stop recording in a forked child, since the file belongs to its parent."""
        self._is_stopped, self._is_held, self._writer = True, False, None
        self._queue = backlog.Queue(self._id)

    # The events.

    def input(self, given: Input) -> None:
        self._put(sum(map(_size_of, given.arguments.values())), self._write_input, given)

    def tags(self, labels: dict[str, str]) -> None:
        self._put(0, self._write_tags, labels)

    def call_began(self, call: OpenCall) -> None:
        """Note that a call has begun. A write's line is on disk when this returns."""
        if call.kind == "tool" and call.effect == "read" and self._unbegun is None:
            self._unbegun = call  # it needs no line yet, so its step waits for the next event
            return
        self._put(len(call.args), self._write_begin, call)
        if call.effect == "model":
            self.asked_model = True
        elif call.effect == "write" and call.is_live:
            self._has_written = True
            self._release()
            if self._queue.steps or self._has_dropped:
                self._overtake(call)

    def call_ended(self, call: OpenCall, until: int) -> None:
        ms = int((perf_counter() - call.began) * 1e5) / 100
        size = call.size
        if self._unbegun is call:
            self._unbegun, size = None, size + len(call.args)
        self._put(size, self._write_call, call, until, ms)

    def call_replayed(
        self, call: OpenCall, recorded: Call, inside: Sequence[Call], until: int
    ) -> None:
        """Write a call that a trace answered.

        `inside` are its recorded descendants, numbered to follow it.
        """
        self._put(0, self._write_replayed, call, recorded, inside, until)

    def close(self, outcome: OpenCall, failure: str | None) -> None:
        """End the trace without waiting for the queued steps, which `drain` waits for."""
        self._is_closed = True
        failed = failure is not None or (outcome.error is not None and not outcome.cancelled)
        end = End("failed" if failed else "cancelled" if outcome.cancelled else "ok", 0)
        end.stream, end.ms = outcome.stream, round((perf_counter() - self._began) * 1000, 1)
        if outcome.result_problem:
            self.incomplete(f"the agent's result: {outcome.result_problem}")
        if self.unseen and not self.asked_model:
            self.incomplete(_UNSEEN.format(min(self.unseen)))
        if failed or (outcome.cancelled and self._has_written):
            self.keep()
        if self._is_held:
            self._queue.clear()
            self.abandon()
        elif self.is_kept or (self._writer and self._writer.was_marked()):
            self.is_kept = True
            # Its last step may go through the whole file again.
            is_long = self._writer is not None and self._writer.size > LOOK_BACK_AT_ONCE
            self._put(outcome.size + is_long * (_LONG + 1), self._fill_end, end, outcome, failure)
            self.then(partial(self._finish, end))
        else:
            self._is_wanted = False
            self.then(self._discard)

    # The queue.

    def _put(self, size: int, step: Step, *args: Any) -> None:
        if call := self._unbegun:  # its arguments may show that what follows is a secret
            self._unbegun = None
            self._put(len(call.args), self._write_begin, call)
        queue = self._queue
        if not (queue.steps or self._is_held or (size > _LONG and self._is_awaited())):
            self._take(step, args)
            return
        if self._is_held:
            queue.add(partial(self._take, step, args), size)
            if queue.size > _MOST_HELD or backlog.used() > 0.5:
                self._release()
            return
        self._start()
        if backlog.used() < 1:
            queue.add(partial(self._take, step, args), size)
        elif not self._has_dropped:
            self._has_dropped = True
            queue.add(self._stop_writing, 0)
        queue.drain_aside()

    def _stop_writing(self) -> None:
        """Stop writing once a step has been dropped.

        What follows may hold a secret that only the dropped step would have shown.
        """
        self._is_stopped = True
        self.incomplete(_TOO_FAST)

    def _is_awaited(self) -> bool:
        """Whether an event loop would wait for a step that is taken now."""
        return self._began_on_loop or bool(self._spares_loop and running_asyncio())

    def _release(self) -> None:
        """Write the held steps. The file is deleted at the end unless the run is kept by then."""
        if self._is_held:
            self._is_held = False
            self._start()
            if self._queue.size > _LONG and self._is_awaited():
                self._queue.drain_aside()
            else:
                self._queue.drain()

    def _start(self) -> TraceWriter | None:
        if self._writer is None and not self._is_stopped:
            try:
                started = self._started.replace(
                    microsecond=self._started.microsecond // 1000 * 1000
                )
                rules = self.redactor.rules
                self.header = make_header(self._id, started, self.agent, rules, self._origin)
                sink = self._open_sink(self.header)
                self._writer = TraceWriter(sink, self.redactor, self._max_bytes)
                self._writer.write(self.header, last=True)
            except Exception as error:
                self._stop(error)
        return self._writer

    def _take(self, step: Step, args: tuple[Any, ...]) -> None:
        if not (self._is_wanted and (writer := self._writer or self._start())):
            return
        if not self._is_stopped:
            try:
                step(writer, *args)
                return
            except BaseException as error:
                self._stop(error)
        # A value that is not written may still reveal that a written one is a password.
        with suppress(Exception):
            step(TraceWriter(NullSink(), self.redactor, _LARGEST), *args)
        with suppress(Exception):
            writer.look_back()

    def _stop(self, error: BaseException) -> None:
        self._is_stopped = True
        is_limit = isinstance(error, TooLarge | sizes.OverLimit)
        reason = error if is_limit else getattr(error, "strerror", None)
        self.incomplete(f"it could not be written ({reason or type(error).__name__})")
        # Pass on an interrupt, such as a timeout, unless the agent has already ended.
        if not (self._is_closed and isinstance(error, Exception)):
            raise_if_interrupted(error)

    def _overtake(self, call: OpenCall) -> None:
        """Write a call's `begin` line ahead of the queue, without its arguments.

        What is not yet scanned may show that an argument is a secret.
        """
        if self._writer is None:
            return
        with suppress(Exception):  # the queued step will report the error
            name = call.name
            if call.kind == "http":
                name = Redactor(self.redactor.rules).text(name.partition("/")[0])
            self._writer.write_ahead(Begin(call.n, call.kind, name, call.effect, None))

    # The steps.

    def _write_input(self, writer: TraceWriter, given: Input) -> None:
        writer.write(replace(given, arguments=writer.input(given.arguments)))

    def _write_tags(self, writer: TraceWriter, labels: dict[str, str]) -> None:
        labels = self.redactor.value(labels)
        writer.write(Tags(labels))
        if writer is self._writer:
            self._tags |= labels

    def _write_begin(self, writer: TraceWriter, call: OpenCall) -> None:
        redactor, is_http = self.redactor, call.kind == "http"
        learned = redactor.learned
        if is_http and call.effect == "model":
            redactor.learn_headers(call.headers or ())
            call.logged_request = {"url": redactor.value(call.url or "")}
        elif is_http:
            headers = redactor.headers(call.headers or ())
            call.logged_request = {"url": redactor.value(call.url or ""), "headers": headers}
        elif call.whereabouts:
            call.logged_request = redactor.value(call.whereabouts)
        if call.problem:
            remedy = "" if call.kind in ("http", "mcp") else "; use ignore= for it"
            self.incomplete(f"{self._name(call)}: {call.problem}{remedy}")
        if call.effect == "model":
            call.logged_args = writer.model_request(call.args, "body" if is_http else None)
        else:
            call.logged_args = writer.payload(call.args)
        call.learned = redactor.learned
        if call.learned != learned and call.logged_request:  # the body held a new secret
            call.logged_request = redactor.value(call.logged_request)
        if call.effect in ("write", "model") and call.is_live:
            shown = call.logged_args if call.effect == "write" else None
            writer.write(Begin(call.n, call.kind, self._name(call), call.effect, shown))

    def _write_call(self, writer: TraceWriter, call: OpenCall, until: int, ms: float) -> None:
        if call.logged_args is None:
            self._write_begin(writer, call)
        result = _result(writer, call)
        if call.result_problem:
            self.incomplete(f"{self._name(call)}: {call.result_problem}")
        error = call.error and writer.raised(call.error)
        returned = call.returned_value and writer.payload(call.returned_value)
        sets = call.sets and self.redactor.value(call.sets)
        line = self._line(writer, call, until)
        line.result, line.error, line.returned, line.ms = result, error, returned, ms
        line.stream, line.returns = call.stream, call.returns
        line.sends = bool(call.stream) and call.has_sends
        line.usage, line.classes = call.usage, call.classes or None
        if sets:
            line.sets, line.sets_order = sets, self._calls + 1
        writer.write(line)
        self._calls += writer is self._writer

    def _write_replayed(
        self, writer: TraceWriter, call: OpenCall, recorded: Call, inside: list[Call], until: int
    ) -> None:
        line = self._line(writer, call, until)
        for field in _RECORDED:
            setattr(line, field, getattr(recorded, field))
        numbers = {old.n: call.n + offset for offset, old in enumerate([recorded, *inside])}
        for old in inside:
            place = {"n": numbers[old.n], "parent": numbers[old.parent], "turn": call.turn}
            writer.write(replace(old, **place, until=0, source="recorded"))
        writer.write(line)
        self._calls += (1 + len(inside)) * (writer is self._writer)

    def _name(self, call: OpenCall) -> str:
        name: str = self.redactor.value(call.name) if call.kind == "http" else call.name
        return name

    def _line(self, writer: TraceWriter, call: OpenCall, until: int) -> Call:
        args, request = call.logged_args, call.logged_request
        if args is not None and call.learned != self.redactor.learned:  # since the call began
            args, request = writer.payload(bytes(args)), self.redactor.value(request)
        line = Call(call.n, call.kind, self._name(call), call.effect, args)
        line.request = request
        line.turn, line.lane, line.attempt = call.turn, call.lane, call.attempt
        line.source = call.answer.source if call.answer else "blocked"
        if until > call.n:
            line.until = until
        if call.parent:
            line.parent = call.parent.n
        if call.failure is not None:
            line.failure = self.redactor.text(call.failure)
        if call.instance:
            line.instance = call.instance.code
        if (tool := call.tool) and self.header:
            line.target = tool.target
            if self.header.tools.get(tool.name) != tool.hash:
                line.schema = tool.hash
        return line

    def _fill_end(
        self, writer: TraceWriter, end: End, outcome: OpenCall, failure: str | None
    ) -> None:
        end = end if writer is self._writer else End("ok", 0)
        end.error = outcome.error and writer.raised(outcome.error)
        end.failure = failure and self.redactor.text(failure)
        end.result = _result(writer, outcome)
        end.returned = outcome.returned_value and writer.payload(outcome.returned_value)
        end.unseen = self.redactor.value(sorted(self.unseen)) if self.unseen else []
        writer.look_back(last=True)
        writer.check_items(end)

    def _finish(self, end: End) -> None:
        """Write the end line and close the file.

        It is tried even after a failure, as the line is small and says why the trace stops short.
        """
        if writer := self._writer:
            try:
                if self._withholds_calls:
                    writer.cut_calls()
                end.calls = 0 if self._withholds_calls else self._calls
                end.tags, end.incomplete = self._tags, self.problem
                writer.write(end, last=True)
            except Exception as error:
                self._stop(error)
            with suppress(OSError):
                writer.sink.close()
        self._is_stopped = True

    def _discard(self) -> None:
        if self._writer and isinstance(self._writer.sink, FileSink):
            self._writer.sink.discard()
        self._writer = None


def warn_once(about: str, message: str, *args: object) -> None:
    if about not in _logged and len(_logged) < 1000:
        _logged.add(about)
        logger.warning(message, *args)


def _size_of(tree: Any) -> int:
    try:
        return len(tree if isinstance(tree, str) else msgspec.json.encode(tree))
    except Exception:  # writing it will say why
        return 0


def _result(writer: TraceWriter, call: OpenCall) -> Raw | None:
    if call.result is not None:
        return writer.payload(call.result)
    call.complete()
    if response := call.response:
        of_model = call.effect == "model"
        return writer.response(response.status, response.headers, response.body, of_model=of_model)
    return None if call.chunks is None else writer.chunks(call.chunks)
