"""How a hook is put into a library, and what happens to a run when the hook does not fit.

The agent still works. A recording is marked incomplete, with one warning, and a replay, eval or
dry run refuses, since it could not keep that library from the world.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from operator import attrgetter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any
from weakref import WeakSet

from dejarun.boundary.core.call import OpenCall, Scope, StopRun
from dejarun.boundary.core.run import Run, current_scope, unhooked, untested
from dejarun.errors import DejarunError, raise_if_interrupted

# By package: its distribution, and the oldest and newest release that the tests run on.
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


def check(module: str) -> None:
    """Warns once if the module's library is outside the table. Traces are then tagged with it."""
    package = _package(module)
    if package not in SUPPORTED or package in untested:
        return
    _, oldest, newest = SUPPORTED[package]
    found, last = _numbers(release(module).split()[-1]), _numbers(newest)
    # A later release keeps the interface until its major number changes, or its minor one in 0.x.
    is_newer = found[:1] > last[:1] if last[0] else found > last
    if found and (found < _numbers(oldest) or is_newer):
        untested[package] = release(module)
        logging.getLogger("dejarun").warning(
            f"{release(module)} is outside the versions that dejarun supports ({oldest} to "
            f"{newest}). If a trace does not fit what the agent did, install one of those."
        )


def release(module: str) -> str:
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
# Takes the scope, the original and its arguments. Gives what to call in its place, or None.
Prepare = Callable[..., Callable[[], Any] | None]
# What using a name or a signature raises once a library has changed it.
MISFITS = (AttributeError, TypeError, ImportError)

_wrappers: WeakSet[Method] = WeakSet()


def needs(*names: str, used_through: tuple[str, ...] = ()) -> Callable[[Patch], Patch]:
    """Makes a hook of a function that patches a module. `names` are its dotted attributes.

    `used_through` names public methods, as "module:Class.method", that every use of the library
    passes. With them, a hook that does not fit affects only the runs that call one outside
    a tool.
    """

    def decorate(patch: Patch) -> Patch:
        @wraps(patch)
        def hook(module: Any) -> None:
            unhooked.pop(module.__name__, None)
            try:
                for name in names:
                    attrgetter(name)(module)
                patch(module)
                check(module.__name__)
            except Exception as error:
                why = _why(module.__name__, error)
                if not (used_through and all(_watch(method, why) for method in used_through)):
                    unhooked[module.__name__] = why
                    if scope := current_scope():
                        with suppress(DejarunError, StopRun):  # the run keeps the finding
                            _report(scope.run, why)

        return hook

    return decorate


def intercepted(original: Method, prepare: Prepare, module: str = "") -> Method:
    """The original, except that inside a run `prepare` may give something to call in its place.

    `prepare` never calls the original itself, so after a fault in it the original runs once.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        instead = None
        if scope := current_scope():
            with contained(scope, module or original.__module__):
                instead = prepare(scope, original, *args, **kwargs)
        return instead() if instead else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)


def intercept(owner: Any, name: str, prepare: Prepare) -> None:
    setattr(owner, name, intercepted(getattr(owner, name), prepare))


@contextmanager
def contained(scope: Scope | None, module: str) -> Iterator[None]:
    """Surrounds a hook's own steps, whose faults must not reach the agent as theirs."""
    try:
        yield
    except DejarunError:
        raise
    except Exception as error:
        raise_if_interrupted(error)
        report_misfit(scope, module, error)


def report_misfit(scope: Scope | None, module: str, error: Exception) -> None:
    if scope and not _is_inside_a_tool(scope.parent):
        _report(scope.run, _why(module, error))


def refuse_if_unhooked(run: Run) -> None:
    if not run.may.write:
        for why in list(unhooked.values()):
            _report(run, why)


def _why(module: str, error: Exception) -> str:
    # The message of another error may hold the agent's data.
    cause = error if isinstance(error, MISFITS) else type(error).__name__
    return f"dejarun's hook does not fit {release(module)} ({cause})"


def _report(run: Run, why: str) -> None:
    remedy = "Upgrade dejarun, or install a version of that library that it fits."
    with run.lock:
        if run.recorder:
            run.recorder.incomplete(why)
        if not run.may.write:
            run.mode.on_blocked("library_unsupported", why, remedy)
            raise DejarunError(f"{why}, so its calls cannot be held back. {remedy}")


def _watch(method: str, why: str) -> bool:
    owner, _, name = method.rpartition(".")
    try:
        call = getattr(kind := resolve_name(owner), name)
    except (ImportError, AttributeError):
        return False

    @wraps(call)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if (scope := current_scope()) and not _is_inside_a_tool(scope.parent):
            _report(scope.run, why)
        return call(*args, **kwargs)

    setattr(kind, name, watched)
    return True


def _is_inside_a_tool(call: OpenCall | None) -> bool:
    """Whether the code runs in a tool whose body a replay does not run."""
    tool = call and call.tool
    return bool(call and ((tool and not tool.replay_at_http) or _is_inside_a_tool(call.parent)))


def replace_everywhere(original: object, replacement: object) -> None:
    """Replaces a function that other modules may have imported by name already."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update({name: replacement for name, v in list(names.items()) if v is original})


def descendants(base: type) -> Iterator[type]:
    found, waiting = {id(base)}, [base]
    for kind in waiting:
        yield kind
        below: list[type] = type.__subclasses__(kind)
        new = [each for each in below if id(each) not in found]
        found.update(map(id, new))
        waiting += new


def for_each_subclass(base: Any, patch: Callable[[Any], None]) -> None:
    """Patches the base, the subclasses that it has, and those that are defined later."""
    own = vars(base).get("__init_subclass__")

    def init_subclass(kind: type, /, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        patch(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    for kind in descendants(base):
        patch(kind)


def wrap_methods(kind: type, names: Iterable[str], wrap: Callable[[str, Method], Method]) -> None:
    """Wraps the methods that the class has or inherits, unless they are wrapped already."""
    for name in names:
        method = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
        if not callable(method) or isinstance(method, staticmethod) or method in _wrappers:
            continue
        wrapper = wrap(name, method)
        _wrappers.add(wrapper)
        # A class may keep a second name for a method, to tell whether it has been overridden.
        aliases = [alias for alias, value in vars(kind).items() if value is method]
        for alias in {name, *(alias for alias in aliases if alias.startswith("_"))}:
            setattr(kind, alias, wrapper)
