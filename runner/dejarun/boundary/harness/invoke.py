"""Call an agent that is named in a file, with the input of a trace."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import cache, lru_cache, reduce
from importlib import import_module
from typing import Any

from dejarun.boundary import hooks
from dejarun.boundary.activate import seal_process
from dejarun.boundary.harness.loop import run_async
from dejarun.boundary.modes.sealed import SealedRun
from dejarun.errors import ConfigError
from dejarun.paths import JsonPath, parse_path

_signature_of = lru_cache(maxsize=16)(inspect.signature)


def load(reference: str, place: str | None = None) -> Any:
    """Import "module:name", which is written at `place`. Raises ConfigError."""
    module, _, name = reference.partition(":")
    if not (module and name):
        raise ConfigError(f'"{reference}" names no function. Write it as module:name.')
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except (Exception, SystemExit) as error:
        subject = f"{place}: {reference}" if place else reference
        raise ConfigError(
            f"{subject} cannot be imported ({type(error).__name__}: {error}). "
            "Write it as module:name, with the module beside config.yaml or installed."
        ) from error


@cache
def prepare_worker() -> None:
    """Before the user's code is imported: importing it, or its setup, must not write either."""
    hooks.install()
    seal_process("it is a write outside any run, in a replay or eval worker", writes_only=True)


def call_agent(
    run: SealedRun, agent: Callable[..., Any], setup: Callable[..., Any] | None, around: Any
) -> BaseException | None:
    """Call the agent inside the context manager `around`, and read its answer to the end.

    Returns what the agent raised. `setup` runs outside, where it may open a real pool; if it
    fails, or the arguments do not fit, ConfigError is raised.
    """
    for role, given in (("agent", agent), ("setup", setup or agent)):
        if not callable(given):
            raise ConfigError(f"the {role} is a {type(given).__name__}. Name a function.")
    arguments = run.recorded_arguments()
    manager = _setup_manager(setup, run, arguments) if setup else None
    if hasattr(manager, "__aenter__") or inspect.iscoroutinefunction(agent):
        return run_async(_call_async(run, agent, arguments, manager, around))
    with ExitStack() as stack:
        with _blaming_setup():
            supplied = stack.enter_context(manager) if manager else None
        args, kwargs = _as_passed(run, agent, arguments, supplied)
        with _Caught() as caught, around:
            _drain(run, agent(*args, **kwargs))
    return caught.error


async def _call_async(
    run: SealedRun, agent: Callable[..., Any], arguments: dict[str, Any], manager: Any, around: Any
) -> BaseException | None:
    async with AsyncExitStack() as stack:
        with _blaming_setup():
            if hasattr(manager, "__aenter__"):
                supplied = await stack.enter_async_context(manager)
            else:
                supplied = stack.enter_context(manager) if manager else None
        args, kwargs = _as_passed(run, agent, arguments, supplied)
        with _Caught() as caught, around:
            await _drain_async(run, agent(*args, **kwargs))
    return caught.error


class _Caught:
    error: BaseException | None = None

    def __enter__(self) -> "_Caught":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.error = error
        return not isinstance(error, KeyboardInterrupt)


@contextmanager
def _blaming_setup() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"setup raised {type(error).__name__}: {error}. It must be a context manager that "
            "takes the recorded input and yields the ignored arguments."
        ) from error


def _setup_manager(setup: Callable[..., Any], run: SealedRun, arguments: dict[str, Any]) -> Any:
    """Parameters named after the agent's get those arguments; a lone other one gets them all."""
    parameters = inspect.signature(setup).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.isgeneratorfunction(setup):
        setup = contextmanager(setup)
    with _blaming_setup():
        if inspect.Parameter.VAR_POSITIONAL in kinds and run.trace.input:
            args, kwargs = run.trace.input.as_passed(arguments)
            return setup(*args, **kwargs)
        if inspect.Parameter.VAR_KEYWORD in kinds:
            return setup(**arguments)
        if len(parameters) == 1 and not parameters.keys() & arguments.keys():
            return setup(dict(arguments))
        return setup(**{name: arguments[name] for name in parameters if name in arguments})


def _as_passed(
    run: SealedRun, agent: Callable[..., Any], arguments: dict[str, Any], supplied: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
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
    given = run.trace.input
    args, kwargs = given.as_passed(arguments) if given else ((), arguments)
    signature = defined and defined.signature
    if signature and not signature.is_exact and arguments.keys() - signature.parameters.keys():
        return args, kwargs  # the rest are its decorator's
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


def _chunks_wanted(run: SealedRun) -> int | None:
    """A replay hangs up where the recorded client did."""
    end = run.trace.end
    hung_up = end and end.stream == "closed" and not run.has_live_model
    return len(end.result or ()) if end and hung_up else None


def _drain(run: SealedRun, answer: Any) -> None:
    if inspect.isgenerator(answer):
        wanted = _chunks_wanted(run)
        for count, _ in enumerate(answer, 1):
            if count == wanted:
                answer.close()
    elif inspect.isawaitable(answer) or hasattr(getattr(answer, "body_iterator", answer), "aclose"):
        run_async(_drain_async(run, answer))


async def _drain_async(run: SealedRun, answer: Any) -> None:
    answer = await answer if inspect.isawaitable(answer) else answer
    stream = getattr(answer, "body_iterator", answer)
    if inspect.isasyncgen(stream):
        count, wanted = 0, _chunks_wanted(run)
        async for _ in stream:
            if (count := count + 1) == wanted:
                await stream.aclose()
    elif inspect.isgenerator(stream):
        _drain(run, stream)
