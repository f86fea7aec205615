"""The memory of an agent: loads from a store are recorded, and a replay never uses the store.

Each run has a shadow, an in-memory stand-in that sees its loads and saves. A recording writes to
its trace only the loads that the shadow could not have answered. So a history is in the trace
once, however often it is loaded.
"""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from functools import partial, wraps
from operator import eq
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import msgspec

from dejarun.boundary.core.call import Decision, OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.run import SCOPE, Mode, Permits, Run, current_scope
from dejarun.boundary.hooks import policy
from dejarun.boundary.hooks.policy import Method
from dejarun.boundary.tape import serve
from dejarun.common.codes import Code
from dejarun.errors import DejarunError
from dejarun.trace.codec import decoding, repeats, values
from dejarun.trace.events import Call

UNKNOWN: Any = object()
_OVER_HTTP = ("OpenAIConversations", "VertexAi", "GcsArtifact")  # class prefixes of HTTP stores
_FIRST_WHOLE_FORMAT = 3  # traces of earlier formats lack the loads of some stores
_LACKS_LOADS = "unrecorded_memory"  # tags a trace that was made by replaying such an old one
_SAVE_IN_A_DRY_RUN = (
    "Record with a store that lives in memory. To let it save for real, list its file under "
    "sandbox_paths, or record without a dry run (in pytest, with --dejarun-live-writes)."
)

# Set while a shadow works, since the framework's in-memory store is hooked like any other.
_IN_SHADOW: ContextVar[bool] = ContextVar("dejarun_in_shadow", default=False)


def tag_conversation(run: Run, conversation: object) -> None:
    if conversation is not None:
        run.tag({"conversation": str(conversation)}, replace=False)


class Shadow:
    """The stand-in for one store in one run. It has a method for each of the store's methods.

    Each method takes a `Use` and then the store's own arguments. In a recording it is called after
    the real method, and its result is dropped.
    """

    LIBRARY: ClassVar[str]
    NAME: ClassVar[str]  # the prefix of its calls' names
    METHODS: ClassVar[dict[str, str]]  # maps each method of the store to one of the shadow
    SAVES: ClassVar[tuple[str, ...]]
    FRONTS: ClassVar[tuple[str, ...]] = ()  # classes that only pass their calls on to another store
    IN_TOOLS: ClassVar[bool] = False  # whether loads are recorded in a tool that will not run again
    LEARNS_FROM_SAVES: ClassVar[bool] = True  # whether it can predict a load from earlier saves
    SHOWN_BY: ClassVar[str] = ""  # a load with this prefix shows that an old trace has this store

    def __init__(self, store: Any, *, answers: bool) -> None:
        self.store, self.answers, self.has_saved = store, answers, False
        self.copy: Callable[[Any], Any] = deepcopy if answers else lambda value: value
        self.set_up()

    def set_up(self) -> None:
        pass

    def act(self, use: "Use", name: str, args: Any, kwargs: Any) -> Any:
        return getattr(self, self.METHODS[name])(use, *args, **kwargs)

    @classmethod
    def is_save(cls, name: str, args: tuple[Any, ...]) -> bool:
        return cls.METHODS[name] in cls.SAVES

    def skip(self, use: "Use", /, *args: Any, **kwargs: Any) -> None:
        """Do nothing, for a method that only the real store needs, such as one that adds tables."""

    @classmethod
    def hook(cls, base: str, *needed: str) -> policy.Patch:
        """A hook for the module that holds the base class of these stores."""
        return policy.needs(*(f"{base}.{name}" for name in needed))(
            lambda module: policy.for_each_subclass(getattr(module, base), cls.hook_class)
        )

    @classmethod
    def hook_class(cls, kind: type) -> None:
        def wrap(name: str, method: Method) -> Method:
            inner = inspect.unwrap(method)  # a decorator may hide that the method is async
            shape = inner if inspect.iscoroutinefunction(inner) else method
            return shadowed(lambda store: cls, name, method, shape)

        # A protocol is only a description of a store.
        if not (kind is cls or kind.__name__ in cls.FRONTS or vars(kind).get("_is_protocol")):
            policy.wrap_methods(kind, cls.METHODS, wrap)


class _RunMemory:
    def __init__(self, run: Run) -> None:
        self.shadows: dict[tuple[int, str | None], Shadow] = {}
        self.counts: Counter[bytes] = Counter()
        trace = run.tape and run.tape.trace
        self.recorded = [call for call in trace.calls if call.kind == "memory"] if trace else []
        self._is_old = trace and (
            trace.header.format < _FIRST_WHOLE_FORMAT or _LACKS_LOADS in trace.tags
        )

    def predates(self, run: Run, kind: type[Shadow]) -> bool:
        """Whether the trace may be from before such stores were recorded.

        If so, the run's own trace will lack their loads too, and is tagged to say that.
        """
        if not (self._is_old and kind.LEARNS_FROM_SAVES):
            return False
        if any(call.name.startswith(kind.SHOWN_BY) for call in self.recorded):
            return False
        run.tag({_LACKS_LOADS: "true"}, replace=False)
        return True


_memories: WeakKeyDictionary[Run, _RunMemory] = WeakKeyDictionary()


class _ReadThrough(Exception):
    """Raised to read an in-process store for real, when there is no trace of its loads."""


class _InStore(Mode):
    """The mode in which a real store's method runs. Its requests and inner stores go unrecorded.

    In a dry run a load is live, as a read tool is, and a save that would last is stopped.
    """

    def __init__(self, outer: Run) -> None:
        super().__init__(Permits(write=outer.may.write))
        self._outer, self.answers_to = outer, outer.mode.answers_to

    def scope(self, *, saves: bool) -> Scope:
        scope = Scope(self.run, in_agent=True)
        if saves or self.run.may.write:
            return scope
        return self.run.begin_call(OpenCall("memory", "load", "read", b"{}"), scope).scope

    def decide(self, call: OpenCall) -> Decision:
        if call.effect == "write" and not (self.run.may.write or call.stub):
            self.on_blocked("write_blocked", f"{call.name} is a store's write", "")
        return super().decide(call)

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        if not self.run.may.write:
            policy.refuse(self._outer, code, what, _SAVE_IN_A_DRY_RUN)


class Use:
    """One call of a store's method. It never waits, so both sync and async wrappers can use it."""

    def __init__(self, run: Run, shadow: Shadow, tool: str | None, asked: Any, saves: bool) -> None:
        self.run, self._shadow, self._tool, self._asked = run, shadow, tool, asked
        self._memory, self.answers, self.saves = _memories[run], shadow.answers, saves
        self.real: Any = UNKNOWN  # what the real store gave
        self.result: Any = UNKNOWN  # what the caller gets
        self.error: BaseException | None = None
        self.may_read = _is_in_process(shadow.store)
        self.recorded_key: dict[str, Any] = {}
        self.returns: Any = None  # set if a plain function gives a coroutine or a generator

    def ask_shadow(self) -> None:
        token = _IN_SHADOW.set(True)
        try:
            with self.run.lock, suppress(_ReadThrough):
                answer = self._shadow.act(self, *self._asked)
                self.result = answer if self.answers else self.result
        except Exception as error:
            is_ours = isinstance(error, policy.MISFITS) or not self.answers
            if is_ours and error is not self.error and not isinstance(error, DejarunError):
                policy.report_misfit(Scope(self.run), self._shadow.LIBRARY, error)
            elif self.answers:
                raise
        finally:
            _IN_SHADOW.reset(token)

    @contextmanager
    def asking_store(self) -> Iterator[None]:
        """Run the real store's method in this block, then show the shadow its result or error."""
        token = SCOPE.set(_InStore(self.run).scope(saves=self.saves))
        try:
            yield
        except Exception as error:
            self.error = error
            raise
        finally:
            with suppress(ValueError):  # the garbage collector may close it, from another context
                SCOPE.reset(token)
            self.real = self.result
            if (self.error or self.real is not UNKNOWN) and not self.run.closed:
                self.ask_shadow()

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
        """Record or replay a load. It returns the very object `expected` if the store agrees.

        `empty` is the value of an unused key. With `new`, a key that the trace lacks is unused.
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
        call.returns = self.returns
        if self.error:
            call.raised(self.error)
            return
        try:
            call.result = msgspec.json.encode(repeats.fold(values.encode(self.real, call.classes)))
        except Exception as error:  # recording never breaks the agent
            call.result_problem = why_not_encoded(error)
        call.end()

    def _recall(self, requests: list[OpenCall], expected: Any, empty: Any, new: bool) -> Any:
        run, is_known = self.run, expected is not UNKNOWN
        if not run.tape or self._memory.predates(run, type(self._shadow)):
            if not is_known and self.may_read:
                raise _ReadThrough
            return expected if is_known else empty
        # With a live model, this run saves other things than the recorded run did.
        if is_known and run.may.ask_model and self._shadow.has_saved:
            return expected
        for request in requests[:1] if is_known else requests:
            if run.tape.equal_calls(request):
                return self._answer(request)
        if is_known or new:
            self.returns = self._usual_return(requests[0].name)
            return expected if is_known else empty
        return self._answer(self._other_new_conversation(requests[-1]) or requests[-1])

    def _usual_return(self, name: str) -> str | None:
        """Guess whether a call that the trace lacks returns a coroutine.

        It does if all the recorded calls of its method (or, without any, of its store) did.
        """
        store = [c for c in self._memory.recorded if c.name.startswith(f"{self._shadow.NAME}.")]
        kinds = {call.returns for call in [c for c in store if c.name == name] or store}
        return "coroutine" if kinds == {"coroutine"} else None

    def _other_new_conversation(self, request: OpenCall) -> OpenCall | None:
        """Find a recorded load that came back empty and differs only in its conversation id.

        The id of a conversation that the run itself began may be random.
        """

        def rest(key: dict[str, Any]) -> dict[str, Any]:
            return {field: value for field, value in key.items() if field != "conversation"}

        def is_empty(call: Call) -> bool:
            return call.name == request.name and not (call.result or call.error)

        for call in filter(is_empty, self._memory.recorded):
            if "conversation" in call.args and rest(call.args) == rest(request.tree()):
                return msgspec.structs.replace(request, args=msgspec.json.encode(call.args))
        return None

    def _answer(self, request: OpenCall) -> Any:
        """Answer a load from the trace. The mode raises if the trace does not hold the load."""
        call = self.run.begin_call(request, Scope(self.run))
        recorded = call.answer and call.answer.recorded
        assert recorded, "no mode lets a load go live"
        self.recorded_key, self.returns = recorded.args, recorded.returns
        if recorded.error:
            self.error = serve.recorded_error(call, recorded)
            raise self.error
        return decoding.decode(repeats.unfold(self.run.restore(recorded.result)), recorded.classes)


def _is_in_process(store: Any) -> bool:
    kind = type(store)
    own = kind.__module__.startswith(("langgraph.", "google.adk."))
    return own and kind.__name__.startswith("InMemory")


def _enclosing_tool(call: OpenCall | None) -> str | None:
    """The name of the outermost enclosing call whose body a replay or trial does not run."""
    name = None
    while call:
        tool = call.tool
        if call.effect != "model" and not (tool and tool.replay_at_http):
            name = call.name
        call = call.parent
    return name


def _begin(
    scope: Scope, kind: type[Shadow], name: str, store: Any, args: Any, kwargs: Any
) -> Use | None:
    """Begin a use of a store, or return None if its method is to be called as it is."""
    run, tool, saves = scope.run, _enclosing_tool(scope.parent), kind.is_save(name, args)
    if not (run.tape or run.may.use_stores) and _is_in_process(store):
        return None  # an import or a setup may fill an in-process store
    if run.may.use_stores:
        if saves and not (run.may.go_live or _is_in_process(store)):  # a canary refuses it
            run.begin_call(OpenCall("memory", f"{kind.NAME}.{name}", "write", b"{}"), scope)
        if run.recorder is None or (tool and not kind.IN_TOOLS):
            return None
    with run.lock:
        memory = _memories.get(run) or _memories.setdefault(run, _RunMemory(run))
        if type(store).__name__.startswith(_OVER_HTTP) and memory.predates(run, kind):
            return None  # the trace holds its requests
        if (id(store), tool) not in memory.shadows:
            try:
                memory.shadows[id(store), tool] = kind(store, answers=not run.may.use_stores)
            except Exception as error:
                policy.report_misfit(Scope(run), kind.LIBRARY, error)
                return None
        shadow = memory.shadows[id(store), tool]
        shadow.has_saved |= saves and kind.LEARNS_FROM_SAVES
    use = Use(run, shadow, tool, (name, args, kwargs), saves)
    if use.answers:
        use.ask_shadow()
    return use


def shadowed(
    find: Callable[[Any], type[Shadow] | None], name: str, method: Method, shape: Method
) -> Method:
    """Wrap a store's method, sync or async as `shape` is. `find` gives the store's shadow."""

    def begin(store: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Use | None, Any]:
        scope = current_scope()
        if scope is None or _IN_SHADOW.get() or not (kind := find(store)):
            return None, args
        if name.endswith("batch"):
            args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)
        return _begin(scope, kind, name, store, args, kwargs), args

    def is_listing(result: Any) -> bool:
        is_plain = name in ("list", "__iter__") or type(result).__module__ == "builtins"
        return is_plain and isinstance(result, Iterator)  # a cursor has other methods too

    def call(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        use, args = begin(store, args, kwargs)
        if use is None:
            return method(store, *args, **kwargs)
        result = None
        if use.result is UNKNOWN:
            with use.asking_store():
                result = method(store, *args, **kwargs)
                if inspect.iscoroutine(result):
                    use.returns = "coroutine"
                elif is_listing(result) and not use.saves:  # it is read whole
                    use.result, use.returns = list(result), "generator"
                else:
                    use.result = result
        if use.returns == "coroutine":
            return _awaited(use, lambda: result)
        return (each for each in use.result) if use.returns else use.result

    async def call_async(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        use, args = begin(store, args, kwargs)
        start = partial(method, store, *args, **kwargs)
        return await (_awaited(use, start) if use else start())

    async def list_async(store: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        use, args = begin(store, args, kwargs)
        if use is None or (use.saves and not use.answers):
            async for item in method(store, *args, **kwargs):
                yield item
            return
        if use.result is UNKNOWN:
            with use.asking_store():
                use.result = [item async for item in method(store, *args, **kwargs)]
        for item in use.result:
            yield item

    is_async = inspect.iscoroutinefunction(shape)
    if inspect.isasyncgenfunction(shape) or (name == "alist" and not is_async):
        return wraps(method)(list_async)
    return wraps(method)(call_async if is_async else call)


async def _awaited(use: Use, start: Callable[[], Any]) -> Any:
    if use.result is UNKNOWN:
        with use.asking_store():
            use.result = await start()
    return use.result
