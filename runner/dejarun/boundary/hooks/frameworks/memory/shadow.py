"""A run's own copy of what it has loaded from a store and saved to it.

A recording keeps one too, and writes to its trace only the loads that the copy could not have
answered. So a history is in the trace once, however often it is loaded, and saves never are.
"""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial, wraps
from operator import eq
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import msgspec

from dejarun.boundary.core.call import OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.run import SCOPE, Permits, Run, current_scope
from dejarun.boundary.hooks.frameworks.memory import repeats
from dejarun.boundary.hooks.frameworks.subclasses import Method, for_each_subclass, wrap_methods
from dejarun.boundary.tape import serve
from dejarun.trace.codec import decoding, values
from dejarun.trace.events import Call

UNKNOWN: Any = object()


def tag_conversation(run: Run, conversation: object) -> None:
    if conversation is not None:
        run.tag({"conversation": str(conversation)}, replace=False)


def is_replaying(scope: Scope | None) -> bool:
    """In a replay or trial, or in the worker of one."""
    return scope is not None and not scope.run.may.use_stores


class Shadow:
    """Stands in for one store in one run. It has a method for each of the store's.

    Each takes a `Use` and then the store's own arguments. While recording it is called after the
    store's, and what it returns is dropped.
    """

    NAME: ClassVar[str]  # leads the names of its calls
    METHODS: ClassVar[dict[str, str]]  # the store's, and the one here for each
    SAVES: ClassVar[tuple[str, ...]]
    IN_TOOLS: ClassVar[bool] = False  # whether loads are recorded in a tool that will not run again

    def __init__(self, store: Any, *, answers: bool) -> None:
        self.store, self.has_saved = store, False
        self.copy: Callable[[Any], Any] = deepcopy if answers else lambda value: value

    @classmethod
    def is_save(cls, operation: str, args: tuple[Any, ...]) -> bool:
        return operation in cls.SAVES

    def setup(self, use: "Use", *args: Any, **kwargs: Any) -> None:
        """Creating tables is for the real store."""

    @classmethod
    def hook(cls, base: type) -> None:
        for_each_subclass(base, cls.hook_class)

    @classmethod
    def hook_class(cls, kind: type) -> None:
        wrap_methods(kind, cls.METHODS, partial(_wrap, cls))


class _RunMemory:
    def __init__(self, run: Run) -> None:
        self.shadows: dict[tuple[int, str | None], Shadow] = {}
        self.counts: Counter[bytes] = Counter()
        calls = run.tape.trace.calls if run.tape else ()
        self.recorded = [call for call in calls if call.kind == "memory"]


_memories: WeakKeyDictionary[Run, _RunMemory] = WeakKeyDictionary()


class _ReadThrough(Exception):
    """The trace is older than recorded memory, and the store lives in this process."""


class Use:
    """One call of a store's method."""

    def __init__(self, scope: Scope, shadow: Shadow, tool: str | None) -> None:
        self.run, self._shadow, self._tool = scope.run, shadow, tool
        self._memory = _memories[scope.run]
        self.answers = is_replaying(scope)
        self.real: Any = UNKNOWN
        self.error: BaseException | None = None
        self.may_read = _is_in_process(shadow.store)
        self.recorded_key: dict[str, Any] = {}

    def load(
        self,
        name: str,
        key: dict[str, Any],
        expected: Any = UNKNOWN,
        *,
        empty: Any = None,
        new: bool = False,
        same: Callable[[Any, Any], Any] = eq,
    ) -> Any:
        """What the store holds. It is `expected` itself, unless the store had something else.

        `empty` is what it holds for an unused key. With `new`, any key that the trace lacks is one.
        """
        name = f"{self._shadow.NAME}.{name}"
        key = {field: value for field, value in key.items() if value is not None}
        key |= {"in": self._tool} if self._tool else {}
        counted = name.encode() + values.dump(key)
        self._memory.counts[counted] += 1
        nth = self._memory.counts[counted]
        keys = [key | {"nth": nth}, key] if nth > 1 else [key]
        requests = [OpenCall("memory", name, "read", values.dump(each)) for each in keys]
        if self.real is UNKNOWN and self.error is None:
            return self._recall(requests, expected, empty, new)
        if self.error is None and expected is not UNKNOWN and same(expected, self.real):
            return expected
        if not self.answers and not (new and self.error is None and self.real == empty):
            self._record(requests[0])
        if self.error:
            raise self.error
        return self.real

    def _record(self, request: OpenCall) -> None:
        call = self.run.begin_call(request, Scope(self.run))
        if self.error:
            call.raised(self.error)
            return
        try:
            tree = repeats.fold(values.encode(self.real, call.classes))
            call.result = msgspec.json.encode(tree)
        except Exception as error:  # recording never breaks the agent
            call.result_problem = why_not_encoded(error)
        call.end()

    def _recall(self, requests: list[OpenCall], expected: Any, empty: Any, new: bool) -> Any:
        run, is_known = self.run, expected is not UNKNOWN
        if not (run.tape and self._memory.recorded):
            if not is_known and self.may_read:
                raise _ReadThrough
            return expected if is_known else empty
        # With a live model, what this run saved is not what the recorded one did.
        if is_known and run.may.ask_model and self._shadow.has_saved:
            return expected
        for request in requests[:1] if is_known else requests:
            if run.tape.equal_calls(request):
                return self._answer(request)
        if is_known or new:
            return expected if is_known else empty
        return self._answer(self._other_new_conversation(requests[-1]) or requests[-1])

    def _other_new_conversation(self, request: OpenCall) -> OpenCall | None:
        """The id of a conversation that the run itself began may be random."""

        def rest(key: dict[str, Any]) -> dict[str, Any]:
            return {field: value for field, value in key.items() if field != "conversation"}

        def is_empty(call: Call) -> bool:
            return call.name == request.name and not (call.result or call.error)

        for call in filter(is_empty, self._memory.recorded):
            if "conversation" in call.args and rest(call.args) == rest(request.tree()):
                return msgspec.structs.replace(request, args=msgspec.json.encode(call.args))
        return None

    def _answer(self, request: OpenCall) -> Any:
        """The mode raises if the trace does not hold the load."""
        call = self.run.begin_call(request, Scope(self.run))
        recorded = call.answer and call.answer.recorded
        assert recorded, "no mode lets a load go live"
        if recorded.error:
            raise serve.recorded_error(call, recorded)
        self.recorded_key = recorded.args
        return decoding.decode(repeats.unfold(self.run.restore(recorded.result)), recorded.classes)


def _is_in_process(store: Any) -> bool:
    kind = type(store)
    own = kind.__module__.startswith(("langgraph.", "google.adk."))
    return own and kind.__name__.startswith("InMemory")


def _is_over_http(store: Any) -> bool:
    return type(store).__name__.startswith(("OpenAIConversations", "VertexAi"))


def _enclosing_tool(call: OpenCall | None) -> str | None:
    """The outermost call around this code whose body a replay or trial does not run."""
    name = None
    while call:
        tool = call.tool
        if call.effect != "model" and not (tool and tool.replay_at_http):
            name = call.name
        call = call.parent
    return name


class _StoreCall:
    """Decides between the store and its shadow. Its caller does the waiting, sync or async."""

    def __init__(self, scope: Scope, shadow: Shadow, tool: str | None, act: Method) -> None:
        self._run, self._act = scope.run, act
        self._use = partial(Use, scope, shadow, tool)
        self._answers = is_replaying(scope)
        self.result: Any = UNKNOWN
        if self._answers:
            with self._run.lock, suppress(_ReadThrough):
                self.result = act(self._use())

    @contextmanager
    def real(self) -> Iterator[None]:
        """Around the store's method, whose own requests and inner stores are no part of the run."""
        aside = Run(may=Permits(write=self._run.may.write))
        token = SCOPE.set(Scope(aside, in_agent=True))
        try:
            yield
        except Exception as error:
            self._observe(error)
            raise
        finally:
            with suppress(ValueError):  # the garbage collector may close it, from another context
                SCOPE.reset(token)
        self._observe(None)

    def _observe(self, error: Exception | None) -> None:
        with self._run.lock:
            use = self._use()
            use.real, use.error = self.result, error
            try:
                answer = None if self._run.closed else self._act(use)
                self.result = answer if self._answers and not error else self.result
            except Exception as failure:  # recording never breaks the agent
                if failure is not error and self._run.recorder:
                    self._run.recorder.incomplete(f"its memory: {why_not_encoded(failure)}")


def _begin(
    kind: type[Shadow], operation: str, store: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _StoreCall | None:
    """None if the store's method is to be called as it is."""
    scope = current_scope()
    if scope is None:
        return None
    run, tool, saves = scope.run, _enclosing_tool(scope.parent), kind.is_save(operation, args)
    if not (run.tape or run.may.use_stores) and _is_in_process(store):
        return None  # a module or a setup may fill one
    if not is_replaying(scope):
        if (
            not run.may.go_live and saves and not _is_in_process(store)
        ):  # a canary, which refuses it
            run.begin_call(OpenCall("memory", f"{kind.NAME}.{operation}", "write", b"{}"), scope)
        if run.recorder is None or (tool and not kind.IN_TOOLS):
            return None
    with run.lock:
        memory = _memories.get(run) or _memories.setdefault(run, _RunMemory(run))
        if run.tape and not memory.recorded and _is_over_http(store):
            return None  # an older trace holds its requests
        if (id(store), tool) not in memory.shadows:
            memory.shadows[id(store), tool] = kind(store, answers=is_replaying(scope))
        shadow = memory.shadows[id(store), tool]
        shadow.has_saved |= saves

    def act(use: Use) -> Any:
        return getattr(shadow, operation)(use, *args, **kwargs)

    return _StoreCall(scope, shadow, tool, act)


def _wrap(kind: type[Shadow], name: str, method: Method) -> Method:
    """The wrapper is of the method's own kind. A listing is read whole."""
    plain = inspect.unwrap(method)

    def begin(store: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[_StoreCall | None, Any]:
        args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
        return _begin(kind, kind.METHODS[name], store, args, kwargs), args

    def call(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        begun, args = begin(store, args, kwargs)
        if begun is None:
            return method(store, *args, **kwargs)
        if begun.result is UNKNOWN:
            with begun.real():
                result = method(store, *args, **kwargs)
                begun.result = list(result) if name == "list" else result
        return iter(begun.result) if name == "list" else begun.result

    async def call_async(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        begun, args = begin(store, args, kwargs)
        if begun is None:
            return await method(store, *args, **kwargs)
        if begun.result is UNKNOWN:
            with begun.real():
                begun.result = await method(store, *args, **kwargs)
        return await begun.result if inspect.iscoroutine(begun.result) else begun.result

    async def list_async(store: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        begun, args = begin(store, args, kwargs)
        if begun is None:
            async for item in method(store, *args, **kwargs):
                yield item
            return
        if begun.result is UNKNOWN:
            with begun.real():
                begun.result = [item async for item in method(store, *args, **kwargs)]
        for item in begun.result:
            yield item

    is_async = inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(plain)
    return wraps(method)(list_async if name == "alist" else call_async if is_async else call)
