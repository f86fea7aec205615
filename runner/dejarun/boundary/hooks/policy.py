"""What a hook needs of its library, and what happens to runs if that is missing.

Importing and running the agent still work. A recording is marked incomplete, with one warning,
and a replay, eval or dry run refuses, since it could not keep that library from the world.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from dejarun.boundary.core.call import OpenCall, StopRun
from dejarun.boundary.core.run import Run, current_scope, unhooked
from dejarun.errors import DejarunError

Patch = Callable[[Any], None]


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
                    _require(module, name)
                patch(module)
            except Exception as error:
                why = f"dejarun's hook does not fit {_release(module.__name__)} ({error})"
                if not (used_through and all(_watch(method, why) for method in used_through)):
                    unhooked[module.__name__] = why
                    if scope := current_scope():
                        with suppress(DejarunError, StopRun):  # the run keeps the finding
                            _report(scope.run, why)

        return hook

    return decorate


def _require(module: Any, name: str) -> None:
    try:
        attrgetter(name)(module)
    except AttributeError:
        raise LookupError(f"{module.__name__} has no {name}") from None


def refuse_if_unhooked(run: Run) -> None:
    if not run.may.write:
        for why in list(unhooked.values()):
            _report(run, why)


def replace_everywhere(original: object, replacement: object) -> None:
    """For a function, which other modules may have imported by name already."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update({name: replacement for name, v in list(names.items()) if v is original})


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
    """One whose body will not run in a replay."""
    tool = call and call.tool
    return bool(call and ((tool and not tool.replay_at_http) or _is_inside_a_tool(call.parent)))


def _release(module: str) -> str:
    from importlib.metadata import packages_distributions, version

    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return f"{module} of Python {sys.version.split()[0]}"
    parts = module.split(".")  # a namespace package, such as google, has no version of its own
    for name in (".".join(parts[:size]) for size in range(1, len(parts) + 1)):
        if number := getattr(sys.modules.get(name), "__version__", None):
            return f"{name} {number}"
    found = packages_distributions().get(package)
    return f"{found[0]} {version(found[0])}" if found else f"{package} of an unknown version"
