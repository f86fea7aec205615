"""memory(): a store of any library, whose loads are recorded and whose saves a replay skips."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial, wraps
from typing import Any, TypeVar
from weakref import finalize

from dejarun.boundary.core.settings import as_tuple
from dejarun.boundary.hooks.frameworks.memory import UNKNOWN, Shadow, Use, shadowed
from dejarun.boundary.hooks.policy import Method, for_each_subclass, wrap_methods
from dejarun.errors import ConfigError
from dejarun.trace.codec import values

Store = TypeVar("Store")

_LARGEST_RECEIPT = 1024  # bytes; a save that gives back more is giving back what it stored
_ITSELF = "(the store)"  # the result of a method that gives the store, or a view of it
_declared: dict[int, type[Shadow]] = {}  # by the id of a class or an object
_kept: list[object] = []  # objects that take no weak reference, so that their ids stay theirs
_hooked: set[type] = set()


def memory(store: Store, *, read: str | Iterable[str]) -> Store:
    """Declare a class, or one object, as the agent's memory. Returns it.

    The methods that `read` names, as in ["get_*", "list_*"], are loads, and are recorded. Its other
    public methods are saves. A replay or trial runs neither.
    """
    kind: type = store if isinstance(store, type) else type(store)
    names, patterns = _public_methods(kind), as_tuple(read)
    loads = {name for name in names if any(fnmatchcase(name, str(each)) for each in patterns)}
    # A pattern may fit nothing, as in a recipe for several stores. A whole name is then a slip.
    unknown = [each for each in patterns if each not in names and "*" not in str(each)]
    if unknown or (patterns and not loads):
        raise ConfigError(
            f"dejarun.memory: read={(unknown or patterns)[0]!r} names no public method of "
            f"{kind.__name__}. It has: {', '.join(names) or 'none'}."
        )
    if kind not in _hooked:
        try:
            for_each_subclass(kind, partial(_hook, names))
        except TypeError:
            raise ConfigError(
                f"dejarun.memory: the methods of {kind.__name__} cannot be replaced. "
                "Declare a small class of your own that calls it."
            ) from None
        _hooked.add(kind)
    try:
        finalize(store, _declared.pop, id(store), None)
    except TypeError:
        _kept.append(store)
    _declared[id(store)] = _shadow_for(kind, names, loads)
    return store


def _public_methods(kind: type) -> list[str]:
    """Leaves out a pydantic model's own methods, and constructors such as `from_url`."""
    found = {name: it for base in reversed(kind.__mro__) for name, it in vars(base).items()}
    return sorted(
        name
        for name, it in found.items()
        if inspect.isroutine(it) and not (name[0] == "_" or isinstance(it, cached_property))
        if not str(getattr(it, "__module__", "")).startswith("pydantic.")
        if name != "model_post_init" and not _is_constructor(name, it)
    )


def _is_constructor(name: str, method: Any) -> bool:
    return isinstance(method, classmethod | staticmethod) and name.startswith("from_")


def _hook(names: list[str], kind: type) -> None:
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        if isinstance(method, classmethod | staticmethod) and not hasattr(method, "is_hooked"):
            setattr(kind, name, _static(kind, name, method))
    wrap_methods(kind, names, lambda name, method: shadowed(partial(_find, name), name, method))


def _static(kind: type, name: str, method: Any) -> Any:
    """Wraps a class method or a static one, for which the class is the store."""

    @wraps(method.__func__)
    def call(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(None, kind)(*args, **kwargs)

    wrapper: Any = classmethod(shadowed(partial(_find, name), name, call))
    wrapper.is_hooked = True
    return wrapper


def _find(name: str, store: Any) -> type[Shadow] | None:
    """The declaration of the object, or else of the nearest of its classes."""
    holders = store.__mro__ if isinstance(store, type) else (store, *type(store).__mro__)
    shadows = (_declared.get(id(each)) for each in holders)
    return next((each for each in shadows if each and name in each.METHODS), None)


class _Declared(Shadow):
    """A declared store. Nothing is known of how it works, so only the trace can answer a load."""

    IN_TOOLS, LEARNS_FROM_SAVES = True, False

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self.latest: dict[bytes, Any] = {}  # for a load that is made more often than recorded


def _shadow_for(kind: type, names: list[str], loads: set[str]) -> type[Shadow]:
    members: dict[str, Any] = {
        f"on_{name}": _operation(_load if name in loads else _save, name) for name in names
    }
    members["METHODS"] = {name: f"on_{name}" for name in names}
    members["SAVES"] = tuple(f"on_{name}" for name in names if name not in loads)
    return type(
        "Declared", (_Declared,), members | {"NAME": kind.__name__, "LIBRARY": kind.__module__}
    )


def _operation(step: Method, name: str) -> Method:
    return lambda shadow, use, /, *args, **kwargs: step(shadow, use, name, args, kwargs)


def _load(shadow: _Declared, use: Use, name: str, args: Any, kwargs: Any) -> Any:
    given = {"args": list(args) or None, **kwargs}
    with suppress(TypeError, ValueError, AttributeError):
        method = inspect.unwrap(getattr(type(shadow.store), name))
        _, *named = inspect.signature(method).bind(None, *args, **kwargs).arguments.items()
        given = dict(named)
    key = {field: it if _encoded(it) else type(it).__name__ for field, it in given.items()}
    place = values.dump([name, key])
    found = shadow.latest[place] = use.load(
        name, key, shadow.latest.get(place, UNKNOWN), same=lambda *_: False
    )
    return shadow.copy(found)


def _save(shadow: _Declared, use: Use, name: str, args: Any, kwargs: Any) -> Any:
    """The trace keeps only a small result, such as a new id, and nothing of what was saved."""
    kind = type(shadow.store)
    if isinstance(use.real, kind):
        use.real = _ITSELF
    elif use.real is not UNKNOWN and not 0 < len(_encoded(use.real)) <= _LARGEST_RECEIPT:
        use.real = None
    found = use.load(name, {}, None, same=lambda _, real: real is None and not use.returns)
    method = inspect.unwrap(getattr(shadow.store, name))
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        return _Nothing()
    gives = getattr(method, "__annotations__", {}).get("return")
    return shadow.store if found == _ITSELF or gives in (kind.__name__, "Self") else found


class _Nothing(nullcontext[None]):
    """The result of a skipped save that is a generator or a context manager."""

    def __iter__(self) -> Any:
        return iter(())


def _encoded(value: Any) -> bytes:
    with suppress(Exception):
        return values.dump(value)
    return b""
