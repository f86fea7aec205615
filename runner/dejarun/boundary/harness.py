"""Loads the user's agent and calls it on a trace's input, with the clock set to the trace's."""

import atexit
import gc
import inspect
import os
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from contextvars import copy_context
from functools import cache, lru_cache, partial, reduce, update_wrapper
from importlib import import_module
from threading import local
from traceback import walk_tb
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from dejarun.boundary import hooks
from dejarun.boundary.activate import seal_process
from dejarun.boundary.core import declarations
from dejarun.boundary.core.header import ZONE, local_zone
from dejarun.boundary.guard import denials
from dejarun.boundary.modes.fallbacks import Fallbacks
from dejarun.boundary.modes.sealed import SealedMode
from dejarun.common.paths import JsonPath, parse_path
from dejarun.common.results import Finding
from dejarun.errors import ConfigError
from dejarun.trace.events import Header, Input

Passed = tuple[tuple[Any, ...], dict[str, Any]]  # by position, and by name

T = TypeVar("T")

_kept = local()  # each thread's event loop
_signature_of = lru_cache(maxsize=16)(inspect.signature)


@contextmanager
def clock_at(header: Header) -> Iterator[None]:
    """Start this process's clock at the trace's start, in its zone. Use it only in a worker."""
    zone = os.environ.get("TZ")
    if header.zone != local_zone():
        _set_zone(header.zone if ZONE.fullmatch(header.zone) else "UTC")
    try:
        with _time_machine().travel(header.started.timestamp()):
            yield
    finally:
        if os.environ.get("TZ") != zone:
            _set_zone(zone)


@cache
def _time_machine() -> Any:
    """Import time_machine without letting it import pytest, which doubles a worker's start."""
    hidden = "pytest" not in sys.modules
    if hidden:
        sys.modules["pytest"] = None  # type: ignore[assignment]
    try:
        import time_machine
    finally:
        if hidden:
            del sys.modules["pytest"]
    return time_machine


def _set_zone(zone: str | None) -> None:
    if zone is None:
        os.environ.pop("TZ", None)
    else:
        os.environ["TZ"] = zone
    if sys.platform != "win32":
        time.tzset()


class _Method(partial[Any]):
    """A method that was named through its class, so an instance has yet to be made."""

    def __new__(cls, function: Callable[..., Any], owner: type) -> Self:
        return super().__new__(cls, function)

    def __init__(self, function: Callable[..., Any], owner: type) -> None:
        update_wrapper(self, function)
        self.owner = owner

    def instance(self) -> Any:
        """Make a new instance for each case, so that none sees what another left in it."""
        try:
            return self.owner()
        except Exception as error:
            kind, method = self.owner.__name__, self.func.__name__
            raise ConfigError(
                f"{kind}.{method} needs an instance, and {kind}() raised {type(error).__name__}: "
                f"{error}. Make one in the module (bot = {kind}(…)) and name it, as in "
                f'{self.owner.__module__}:bot.{method}, or have setup yield {{"self": instance}}.'
            ) from None


class Denied(ConfigError):
    """The error of an import or a setup that failed because the sandbox denied something."""

    def __init__(self, who: str, denial: Finding) -> None:
        self.denial = denial
        self.finding = replace(denial, message=f"{who} could not finish: {denial.message}")
        super().__init__(self.finding.describe())


def why_not_run(error: ConfigError) -> Finding:
    if isinstance(error, Denied):
        return error.finding
    return Finding("agent_not_run", "breaking", str(error))


@contextmanager
def _blaming(who: str, explain: Callable[[str], str]) -> Iterator[None]:
    """Raise ConfigError if an import or a setup fails, and name the denial that made it fail."""
    denied = denials.Process.between_runs
    before = denied[-1] if denied else None
    try:
        yield
    except (Exception, SystemExit) as error:
        denials.keep(*denials.from_kernel(error))
        running = {frame.f_code for frame, _ in walk_tb(error.__traceback__)}
        if any(agent.code in running for agent in declarations.agents.values()):
            remedy = 'In a script, put that call under: if __name__ == "__main__"'
            raise ConfigError(f"{who} calls the agent, outside any replay. {remedy}") from error
        # These are faults in the code, even after a denial that was caught.
        is_own = isinstance(error, ModuleNotFoundError | SyntaxError | NameError | AttributeError)
        if denied and denied[-1] is not before and not is_own:
            raise Denied(who, denied[-1]) from error
        raise ConfigError(explain(f"{type(error).__name__}: {error}")) from error


_blaming_setup = partial(
    _blaming,
    "setup",
    "setup raised {}. It must be a context manager that takes the recorded input and yields the "
    "ignored arguments.".format,
)


def load(reference: str, place: str | None = None) -> Any:
    """Import "module:name", or raise ConfigError. `place` is where the config names it."""
    module, _, name = reference.partition(":")
    if not (module and name):
        raise ConfigError(f'"{reference}" names no function. Write it as module:name.')
    subject = f"{place}: {reference}" if place else reference
    remedy = "Write it as module:name, with the module beside config.yaml or installed."
    with _blaming(
        f"{subject}: its import", lambda why: f"{subject} cannot be imported ({why}). {remedy}"
    ):
        *outer, last = name.split(".")
        owner: Any = reduce(getattr, outer, _import(module))
        found = getattr(owner, last)
        is_method = isinstance(owner, type) and inspect.getattr_static(owner, last, None) is found
        return _Method(found, owner) if is_method and inspect.isfunction(found) else found


def _import(module: str) -> Any:
    """Import a module with the garbage collector paused, and exempt its objects from collection.

    An import makes many objects that stay for good, and little garbage.
    """
    if module in sys.modules or not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        imported = import_module(module)
        gc.freeze()
        return imported
    finally:
        gc.enable()


@cache
def prepare_worker() -> None:
    """Install the hooks and block writes outside a run.

    This comes before the user's code is imported, since its imports and setup must not write
    either.
    """
    hooks.install()
    seal_process("it is a write outside any run, in a replay or eval worker", writes_only=True)


def call_agent(
    run: SealedMode, agent: Callable[..., Any], setup: Callable[..., Any] | None, around: Any
) -> BaseException | None:
    """Call an agent with its trace's input. A replay closes a stream where the recording did."""
    if not callable(agent):
        raise ConfigError(f"the agent is a {type(agent).__name__}. Name a function.")
    arguments, given, end = run.recorded_arguments(), run.trace.input, run.trace.end
    hung_up = end and end.stream == "closed" and not run.run.may.ask_model
    chunks = len(end.result or ()) if end and hung_up else None
    bind = partial(_as_passed, agent, arguments, given)
    return call(agent, bind, open_setup(setup, arguments, given), around, chunks)


def call(
    function: Callable[..., Any],
    bind: Callable[[Any], Passed],
    setup: Any,
    around: AbstractContextManager[object],
    chunks: int | None = None,
) -> BaseException | None:
    """Call `function` inside `around`, read its answer to the end, and return what it raised.

    `setup` comes from `open_setup`. It is entered outside `around`, where it may open a real pool,
    and `bind` makes the arguments from what it yields. If it fails, ConfigError is raised.
    A stream is closed after `chunks` of it, if that is given.
    """
    is_async = hasattr(setup, "__aenter__") and type(setup) is not nullcontext
    # Inside a loop, a plain agent could not call `asyncio.run`.
    on_loop = is_async or inspect.iscoroutinefunction(function)
    raised = None

    async def steps() -> None:
        nonlocal raised
        async with AsyncExitStack() as stack:
            with _blaming_setup():
                if is_async:
                    supplied = await stack.enter_async_context(setup)
                else:
                    supplied = stack.enter_context(setup)
            args, kwargs = bind(supplied)
            try:
                with around:
                    answer = function(*args, **kwargs)
                    if on_loop:
                        await _drain_async(answer, chunks)
                    else:
                        _drain(answer, chunks)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                raised = error
            with _blaming_setup():
                await stack.aclose()

    if on_loop:
        run_async(steps())
    else:
        with suppress(StopIteration):  # it awaits nothing that suspends it
            steps().send(None)
    return raised


def open_setup(
    setup: Callable[..., Any] | None, arguments: dict[str, Any], given: Input | None = None
) -> Any:
    """Call a `setup`, and return its context manager without entering it."""
    if setup is None:
        return nullcontext()
    if not callable(setup):
        raise ConfigError(f"the setup is a {type(setup).__name__}. Name a function.")
    with _blaming_setup():
        opener = contextmanager(setup) if inspect.isgeneratorfunction(setup) else setup
        return call_with_input(opener, arguments, given) or nullcontext()


def call_with_input(
    function: Callable[..., Any], arguments: dict[str, Any], given: Input | None = None
) -> Any:
    """Call a function with the recorded input.

    Parameters named after arguments get those, and a lone other one gets them all. `*args` gets
    them as the agent did, if `given` says how that was.
    """
    parameters = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.VAR_POSITIONAL in kinds and given:
        args, kwargs = given.as_passed(arguments)
        return function(*args, **kwargs)
    if inspect.Parameter.VAR_KEYWORD in kinds:
        return function(**arguments)
    if len(parameters) == 1 and not parameters.keys() & arguments.keys():
        return function(dict(arguments))
    return function(**{name: arguments[name] for name in parameters if name in arguments})


def _as_passed(
    agent: Callable[..., Any], arguments: dict[str, Any], given: Input | None, supplied: Any
) -> Passed:
    """The agent's arguments: the recorded ones, and what its setup has supplied."""
    defined = getattr(agent, "__dejarun_agent__", None)
    ignored: tuple[JsonPath, ...] = defined.signature.ignore if defined else ()
    if supplied is not None and not isinstance(supplied, Mapping):
        if len(ignored) != 1:
            raise ConfigError('setup must yield a dict of arguments, as in {"deps": deps}.')
        whole = type(supplied) is type(arguments.get(str(ignored[0][0])))
        _put(arguments, ignored[0][:1] if whole else ignored[0], supplied)
    elif supplied:
        by_last_step = {path[-1]: path for path in ignored if path[-1] not in arguments}
        for key, value in supplied.items():
            _put(arguments, by_last_step.get(key) or parse_path(key), value)
    args, kwargs = given.as_passed(arguments) if given else ((), arguments)
    if isinstance(agent, _Method) and [*_signature_of(agent.func).parameters][:1] == ["self"]:
        args = (kwargs.pop("self") if "self" in kwargs else agent.instance(), *args)
    signature = defined and defined.signature
    if signature and not signature.is_exact and arguments.keys() - signature.parameters.keys():
        return args, kwargs  # its decorator supplies the rest
    signature_of = _signature_of if inspect.isfunction(agent) else inspect.signature
    try:
        signature_of(agent).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(
            f"the agent does not take the recorded input ({error}). "
            "An argument that was ignored while recording comes from the suite's setup, or --setup."
        ) from None
    return args, kwargs


def _put(holder: Any, path: JsonPath, value: Any) -> None:
    try:
        for step in path[:-1]:
            holder = holder[step] if isinstance(holder, dict) else getattr(holder, str(step))
    except (LookupError, AttributeError):
        raise ConfigError(f'setup yields "{path[-1]}" for an input that has no "{step}".') from None
    if isinstance(holder, dict):
        holder[path[-1]] = value
    else:
        object.__setattr__(holder, str(path[-1]), value)


def _drain(answer: Any, chunks: int | None) -> None:
    if inspect.isgenerator(answer):
        for count, _ in enumerate(answer, 1):
            if count == chunks:
                answer.close()
    elif inspect.isawaitable(answer) or hasattr(getattr(answer, "body_iterator", answer), "aclose"):
        run_async(_drain_async(answer, chunks))


async def _drain_async(answer: Any, chunks: int | None) -> None:
    answer = await answer if inspect.isawaitable(answer) else answer
    stream = getattr(answer, "body_iterator", answer)
    if inspect.isasyncgen(stream):
        count = 0
        async for _ in stream:
            if (count := count + 1) == chunks:
                await stream.aclose()
    elif inspect.isgenerator(stream):
        _drain(stream, chunks)


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run on the worker's one loop, and leave no task or generator running.

    The loop stays open as in production, since a module's clients and locks belong to it.
    """
    import asyncio

    if not hasattr(_kept, "runner"):
        _kept.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        atexit.register(_kept.runner.close)
    runner: asyncio.Runner = _kept.runner
    try:
        return runner.run(work, context=copy_context())
    finally:
        runner.run(_end_the_rest(), context=copy_context())


async def _end_the_rest() -> None:
    import asyncio

    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    loop = asyncio.get_running_loop()
    await loop.shutdown_asyncgens()
    loop._asyncgens_shutdown_called = False  # type: ignore[attr-defined]  # or later ones warn


def fakes_factory(fallbacks: Fallbacks) -> Callable[[dict[str, Any], Input | None], Any] | None:
    """A function that makes the suite's fakes from the recorded input. Raises ConfigError."""
    return partial(call_with_input, load(fallbacks.fakes)) if fallbacks.fakes else None
