"""Generated agents give their caller the same, whether they are recorded or not."""

import asyncio
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dejarun
from dejarun.redaction.redactor import Redactor
from dejarun.trace import backlog
from dejarun.trace.codec import values
from dejarun.trace.reader import read_trace
from tests.support.runs import only_trace

VALUES = {
    "small": {"id": 7, "tags": ("a", "b")},
    "secret": {"password": "hunter2-Zx81"},
    "long": "Line 7 is from c7@shop.com.\n" * 1000,  # redacted off the event loop
    "unrecordable": object(),
}
steps = st.lists(
    st.tuples(
        st.sampled_from(["read", "write", "model"]),
        st.sampled_from(["plain", "streamed", "in a thread", "failing"]),
        st.sampled_from(list(VALUES)),
    ),
    max_size=4,
)
# "late" is a deadline or a cancellation that falls just as the agent returns.
SYNC_ENDS = ["returns", "raises", "interrupted", "hung up"]
ASYNC_ENDS = [
    "returns",
    "raises",
    "hung up",
    "cancelled",
    "timed out",
    "late cancel",
    "late deadline",
]
shapes = st.one_of(
    st.tuples(st.sampled_from(["function", "generator", "threaded"]), st.sampled_from(SYNC_ENDS)),
    st.tuples(st.sampled_from(["coroutine", "async generator"]), st.sampled_from(ASYNC_ENDS)),
)


class Program:
    """An agent, and a log of all that it and its caller see."""

    def __init__(self, steps, kind, end, is_recorded):
        self.steps, self.kind, self.end, self.is_recorded = steps, kind, end, is_recorded
        self.log, self.loop_turns = [], 0

    def tool(self, effect, function):
        if not self.is_recorded:
            return function
        return dejarun.tool(effect=effect, name=f"{effect}_{function.__name__}")(function)

    def agent(self, function):
        return dejarun.agent(name="generated")(function) if self.is_recorded else function

    def step(self, effect, how, name):
        def plain(name):
            self.log.append((effect, name))
            if how == "failing":
                raise LookupError(name)
            return VALUES[name]

        def streamed(name):
            yield plain(name)

        if how == "streamed":
            return next(iter(list(self.tool(effect, streamed)(name))))
        try:
            if how != "in a thread":
                return self.tool(effect, plain)(name)
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.tool(effect, plain), name).result()
        except LookupError as error:
            return error.args

    async def async_step(self, effect, how, name):
        async def awaited(name):
            await asyncio.sleep(0)
            self.log.append((effect, name))
            return VALUES[name]

        if how == "plain":
            return await self.tool(effect, awaited)(name)
        return self.step(effect, how, name)

    def finish(self):
        if self.end == "raises":
            raise ValueError(VALUES["long"]) from KeyError("cause")
        if self.end == "interrupted":
            raise KeyboardInterrupt

    async def async_finish(self):
        self.finish()
        if self.end in ("timed out", "late deadline"):
            self.deadline.reschedule(0)
        if self.end in ("cancelled", "late cancel"):
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        if self.end in ("timed out", "cancelled"):
            await asyncio.Event().wait()

    def call(self):
        def function():
            results = [self.step(*each) for each in self.steps]
            self.finish()
            return results

        def generator():
            try:
                for each in self.steps:
                    self.log.append(("sent", (yield self.step(*each))))
                self.finish()
            finally:
                self.log.append("cleaned up")

        if self.kind == "function":
            return self.agent(function)()
        if self.kind == "threaded":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.agent(function)).result()
        with closing(self.agent(generator)()) as stream:
            for chunk in stream:
                self.log.append(("got", chunk))
                if self.end == "hung up":
                    break
        return None

    async def call_async(self):
        async def coroutine():
            results = [await self.async_step(*each) for each in self.steps]
            await self.async_finish()
            return results

        async def generator():
            try:
                for each in self.steps:
                    yield await self.async_step(*each)
                await self.async_finish()
            finally:
                self.log.append("cleaned up")

        def count():
            self.loop_turns += 1
            asyncio.get_running_loop().call_soon(count)

        count()
        try:
            async with asyncio.timeout(None) as self.deadline:
                if self.kind == "coroutine":
                    return await self.agent(coroutine)()
                async with aclosing(self.agent(generator)()) as stream:
                    async for chunk in stream:
                        self.log.append(("got", chunk))
                        if self.end == "hung up":
                            break
        finally:
            self.log.append(("turns of the loop", self.loop_turns))

    def seen(self):
        try:
            is_async = self.kind in ("coroutine", "async generator")
            self.log.append(asyncio.run(self.call_async()) if is_async else self.call())
        except BaseException as error:
            self.log.append(repr((error, error.__cause__, type(error.__context__))))
        return self.log


@settings(max_examples=150, derandomize=True, deadline=None)
@given(steps, shapes, st.sampled_from([1, 0]))
def test_the_caller_sees_no_difference(steps, shape, sample):
    with tempfile.TemporaryDirectory() as folder:
        dejarun.configure(traces=folder, sample=sample)
        assert Program(steps, *shape, True).seen() == Program(steps, *shape, False).seen()
        paths = list(Path(folder).glob("*.jsonl"))
        assert len(paths) == 1 or not sample
        for path in paths:
            if sample:
                assert read_trace(path).end
            backlog.settle()
            assert not (path.exists() and "hunter2" in path.read_text())


class TimeLimit(Exception):
    """What a task queue's signal handler raises."""


@pytest.mark.parametrize("sample", [1, 0])
@pytest.mark.parametrize("limit", [TimeLimit, TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize(("owner", "step"), [(Redactor, "json"), (values, "dump")])
def test_a_time_limit_that_falls_while_recording_reaches_the_agent(
    traces, monkeypatch, owner, step, limit, sample
):
    def expire(*given):
        raise limit

    def slow(*args):
        if "rows" in repr(args) and not fired:
            fired.append(True)
            signal.raise_signal(signal.SIGUSR1)
        return original(*args)

    @dejarun.agent
    def answer():
        dejarun.tool(effect="read", name="export")(lambda: {"rows": 1})()
        dejarun.tool(effect="write", name="refund")(lambda: refunds.append(1))()

    original, fired, refunds = getattr(owner, step), [], []
    monkeypatch.setattr(owner, step, slow)
    monkeypatch.setenv("DEJARUN_SAMPLE", str(sample))
    before = signal.signal(signal.SIGUSR1, expire)
    try:
        with pytest.raises(limit):
            answer()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not refunds
    assert all(read_trace(path).status != "ok" for path in traces.glob("*.jsonl"))


def test_a_lazy_attribute_of_a_tools_object_is_not_loaded(traces):
    class Lazy:
        __class__ = property(lambda self: loaded.append(self) or str)

    class Table:
        def __init__(self):
            self.user = Lazy()

        @dejarun.tool(effect="read")
        def get(self):
            return 1

    loaded = []
    dejarun.agent(lambda: Table().get())()
    assert (loaded, read_trace(only_trace(traces)).status) == ([], "ok")
