"""How a hook is put into a library, and what happens to a run when the hook does not fit.

The agent still works. A recording is marked incomplete, with one warning, and a replay, eval or
dry run refuses, since it could not stop that library's side effects.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, wraps
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, NoReturn
from weakref import WeakSet

from dejarun.boundary.core.call import Scope, StopRun
from dejarun.boundary.core.run import Run, current_scope, unhooked, untested
from dejarun.common.codes import Code
from dejarun.errors import DejarunError, raise_if_interrupted
from dejarun.trace.codec.objects import descendants

# Each package's distribution name, and the oldest and newest release that the tests run on.
SUPPORTED = {
    "agents": ("openai-agents", "0.17", "0.30"),
    "google.adk": ("google-adk", "1.21", "2.17"),
    "langchain_core": ("langchain-core", "1.2", "1.9"),
    "langgraph": ("langgraph", "1.0", "1.3"),
    "mcp": ("mcp", "1.25", "2.4"),
    "pydantic_ai": ("pydantic-ai-slim", "1.39", "2.82"),
    "aiohttp": ("aiohttp", "3.12", "3.14"),
    "httpx": ("httpx", "0.28", "0.29"),
    "requests": ("requests", "2.32", "2.34"),
    "urllib3": ("urllib3", "1.26", "2.8"),
}


def _check_version(module: str) -> None:
    """Warn once if the module's library is at a version outside `SUPPORTED`, and tag traces so."""
    package = _package(module)
    if package not in SUPPORTED or package in untested:
        return
    (_, oldest, newest), named = SUPPORTED[package], _release(module)
    found, last = _numbers(named.split()[-1]), _numbers(newest)
    # A later release keeps the interface until its major number changes, or its minor one in 0.x.
    is_newer = found[:1] > last[:1] if last[0] else found > last
    if found and (found < _numbers(oldest) or is_newer):
        untested[package] = named
        logging.getLogger("dejarun").warning(
            f"{named} is outside the versions that dejarun supports ({oldest} to {newest}). "
            "If a trace does not fit what the agent did, install one of those."
        )


def _release(module: str) -> str:
    """The name and version of the library that holds a module."""
    package = _package(module)
    if package in sys.stdlib_module_names:
        return f"{module} of Python {sys.version.split()[0]}"
    name = SUPPORTED[package][0] if package in SUPPORTED else package
    return f"{name} {getattr(sys.modules.get(package), '__version__', None) or _installed(name)}"


@cache
def _installed(distribution: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _package(module: str) -> str:
    return ".".join(module.split(".")[: 2 if module.startswith("google.") else 1])


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


Patch = Callable[[Any], None]
Method = Callable[..., Any]
# A `Prepare` takes the scope, the original and its arguments, and returns a substitute or None.
Prepare = Callable[..., Callable[[], Any] | None]
# These errors suggest that a library has changed a name or a signature that a hook relies on.
MISFITS = (AttributeError, TypeError, ImportError)

_wrappers: WeakSet[Method] = WeakSet()


def needs(*names: str, used_through: str = "") -> Callable[[Patch], Patch]:
    """Turn a function that patches a module into a hook. `names` are the attributes it relies on.

    `used_through` names a method, as "module:Class.method", that every use of the library passes.
    With it, a hook that does not fit affects only the runs that call that method outside a tool.
    """

    def decorate(patch: Patch) -> Patch:
        @wraps(patch)
        def hook(module: Any) -> None:
            unhooked.pop(module.__name__, None)
            try:
                for name in names:
                    attrgetter(name)(module)
                patch(module)
                _check_version(module.__name__)
            except Exception as error:
                why = _why(module.__name__, error)
                owner, _, method = used_through.rpartition(".")
                try:
                    intercept(resolve_name(owner), method, lambda it, *_, **__: _report(it, why))
                except (ImportError, AttributeError, ValueError):  # there is no method to watch
                    unhooked[module.__name__] = why
                    if scope := current_scope():
                        with suppress(DejarunError, StopRun):  # the run keeps the finding
                            _report(Scope(scope.run), why)

        return hook

    return decorate


def intercepted(original: Method, prepare: Prepare, module: str = "") -> Method:
    """Wrap a function so that, inside a run, `prepare` may return a substitute to call instead.

    `prepare` never calls the original itself, so after a fault in it the original runs once.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        instead = None
        if scope := current_scope():
            try:
                instead = prepare(scope, original, *args, **kwargs)
            except Exception as error:
                report_misfit(scope, module or original.__module__, error)
        return instead() if instead else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)


def intercept(owner: Any, name: str, prepare: Prepare) -> None:
    setattr(owner, name, intercepted(getattr(owner, name), prepare))


def report_misfit(scope: Scope | None, module: str, error: Exception) -> None:
    """Report an error in a hook's own code, so that the agent does not take it for its own."""
    if isinstance(error, DejarunError):
        raise error
    raise_if_interrupted(error)
    if scope:
        _report(scope, _why(module, error))


def refuse(run: Run, code: Code, what: str, remedy: str) -> NoReturn:
    """Add a finding and raise, for an action that a replay, eval or dry run cannot make safe."""
    with run.lock:
        run.mode.on_blocked(code, what, remedy)
    raise DejarunError(f"{what}. {remedy}")


def refuse_if_unhooked(run: Run) -> None:
    if not run.may.write:
        for why in list(unhooked.values()):
            _report(Scope(run), why)


def _why(module: str, error: Exception) -> str:
    # Other errors are shown only by type, since their messages may hold the agent's data.
    cause = error if isinstance(error, MISFITS) else type(error).__name__
    return f"dejarun's hook does not fit {_release(module)} ({cause})"


def _report(scope: Scope, why: str) -> None:
    run, call = scope.run, scope.parent
    while call:
        if call.tool and not call.tool.replay_at_http:
            return  # a replay does not run this tool's body
        call = call.parent
    with run.lock:
        if run.recorder:
            run.recorder.incomplete(why)
    if not run.may.write:
        remedy = "Upgrade dejarun, or install a version of that library that it fits."
        refuse(run, "library_unsupported", why, remedy)


def for_each_subclass(base: Any, patch: Callable[[Any], None]) -> None:
    """Patch the base, the subclasses that it has, and those that are defined later."""
    own = vars(base).get("__init_subclass__")

    def init_subclass(kind: type, /, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        patch(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    for kind in descendants(base):
        patch(kind)


def wrap_methods(kind: type, names: Iterable[str], wrap: Callable[[str, Method], Method]) -> None:
    """Wrap the methods that the class has or inherits, unless they are wrapped already."""
    for name in names:
        method = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
        if not callable(method) or isinstance(method, staticmethod) or method in _wrappers:
            continue
        wrapper = wrap(name, getattr(kind, name))  # getattr binds a wrapt wrapper to the class
        _wrappers.add(wrapper)
        # A class may keep a second name for a method, to tell whether it has been overridden.
        aliases = [alias for alias, value in vars(kind).items() if value is method]
        for alias in {name, *(alias for alias in aliases if alias.startswith("_"))}:
            setattr(kind, alias, wrapper)


def intercept_methods(kind: type, names: Iterable[str], prepare: Prepare, module: str = "") -> None:
    wrap_methods(kind, names, lambda _, method: intercepted(method, prepare, module))


def watch_result(kind: type, name: str, see: Method, module: str) -> None:
    """Wrap an async method to call `see(scope, result, *args)` after it, even outside a run."""

    def wrap(_: str, method: Method) -> Method:
        @wraps(method)
        async def watched(*args: Any, **kwargs: Any) -> Any:
            result, scope = await method(*args, **kwargs), current_scope()
            try:
                see(scope, result, *args, **kwargs)
            except Exception as error:
                report_misfit(scope, module, error)
            return result

        return watched

    wrap_methods(kind, [name], wrap)
