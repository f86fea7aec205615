"""memory() wraps a store of any library, so that a replay answers its loads and skips its saves."""

import copy
import copyreg
import inspect
from collections.abc import Iterable, MappingView
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial, partialmethod, wraps
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, ClassVar, TypeVar
from weakref import finalize

from dejarun.boundary.core.settings import as_tuple
from dejarun.boundary.hooks.frameworks.memory import UNKNOWN, Shadow, Use, shadowed
from dejarun.boundary.hooks.policy import Method, for_each_subclass, wrap_methods
from dejarun.errors import ConfigError
from dejarun.trace.codec import values

Store = TypeVar("Store")

_LARGEST_RECEIPT = 1024  # bytes; a larger result of a save is taken to be the stored data
_ITSELF = "(the store)"  # recorded for a method that returns the store, or a view of it
_UNFINISHED = "(to be awaited or entered)"  # recorded for a result such as a future or a lock
_OPERATOR_LOADS = ("__getitem__", "__contains__", "__iter__", "__len__")
_ENTERING = ("__enter__", "__aenter__")
_BLOCKS = (*_ENTERING, "__exit__", "__aexit__")  # a replay skips them, and a canary may run them
_OPERATORS = (*_OPERATOR_LOADS, *_BLOCKS, "__setitem__", "__delitem__")
_FUNCTIONS = (FunctionType, MethodType, BuiltinFunctionType, partial)
_declared: dict[int, type["_Declared"]] = {}  # by the id of a class or an object
_kept: list[object] = []  # objects with no weak reference, kept so that their ids are not reused


def memory(store: Store, *, read: str | Iterable[str]) -> Store:
    """Declare a class, or one object, as the agent's memory. Returns it.

    The methods and properties that `read` names, as in ["get_*", "list_*"], are loads, and are
    recorded. Its other public methods are saves. A replay or trial runs neither.
    """
    kind: type = store if isinstance(store, type) else type(store)
    patterns = tuple(map(str, as_tuple(read)))
    try:
        shadow = _hook(kind, patterns)
    except TypeError:
        raise ConfigError(
            f"dejarun.memory: the methods of {kind.__name__} cannot be replaced. "
            "Declare a small class of your own that calls it."
        ) from None
    own = {} if store is kind else getattr(store, "__dict__", {})
    names = [*shadow.METHODS, *(name for name, it in own.items() if type(it) in _FUNCTIONS)]
    # A glob may match nothing, as when shared between stores. An exact name must exist.
    unknown = [each for each in patterns if each not in names and "*" not in each]
    if unknown or (patterns and not any(fnmatchcase(n, each) for n in names for each in patterns)):
        public = ", ".join(name for name in _members(kind, kind) if name[0] != "_")
        raise ConfigError(
            f"dejarun.memory: read={(unknown or patterns)[0]!r} names no public method of "
            f"{kind.__name__}. It has: {public or 'none'}."
        )
    if store is not kind:
        _follow_copies(kind)
    _declare(store, shadow)
    return store


def _declare(store: Any, shadow: type["_Declared"]) -> None:
    if id(store) not in _declared:
        try:
            finalize(store, _declared.pop, id(store), None)
        except TypeError:
            _kept.append(store)
    _declared[id(store)] = shadow


@cache
def _follow_copies(kind: type) -> None:
    """Declare each copy of a declared object too, since frameworks copy what they are given."""

    def plain_copy(store: Any, memo: Any = None) -> Any:
        reduce = copyreg.dispatch_table.get(type(store))
        parts = reduce(store) if reduce else store.__reduce_ex__(4)
        return store if isinstance(parts, str) else copy._reconstruct(store, memo, *parts)  # type: ignore[attr-defined]

    def copied(store: Any, make: Method, /, *args: Any, **kwargs: Any) -> Any:
        twin = make(store, *args, **kwargs)
        if id(store) in _declared:
            _declare(twin, _declared[id(store)])
        return twin

    for name in ("__copy__", "__deepcopy__"):
        setattr(kind, name, partialmethod(copied, getattr(kind, name, plain_copy)))


def _members(kind: type, declared: type) -> dict[str, Any]:
    """List a store's public methods, operators and properties, except pydantic's and constructors.

    What a subclass has from an unrelated base, such as a session manager's, is not the store's.
    """
    found = {name: it for base in reversed(kind.__mro__) for name, it in vars(base).items()}
    others = [base for base in kind.__mro__ if declared not in base.__mro__]
    unrelated = {name for base in others for name in vars(base)}.difference(dir(declared))
    return {
        name: it
        for name, it in sorted(found.items())
        if (name[0] != "_" or name in _OPERATORS) and name not in unrelated
        if (inspect.isroutine(it) or isinstance(it, property))
        if not str(getattr(it, "__module__", "")).startswith("pydantic.")
        if not (name == "model_post_init" or _is_constructor(name, it))
        if not isinstance(it, cached_property)
    }


def _is_constructor(name: str, method: Any) -> bool:
    return isinstance(method, classmethod | staticmethod) and name.startswith("from_")


@cache
def _hook(declared: type, patterns: tuple[str, ...]) -> type["_Declared"]:
    """Wrap the members of a class and of its subclasses, and return the shadow for them."""

    class Declared(_Declared):
        LIBRARY, NAME, READ, METHODS = declared.__module__, declared.__name__, patterns, {}

    def hook(kind: type) -> None:
        for name, member in _members(kind, declared).items():
            if isinstance(member, property) and not Declared.is_load(name):
                continue
            Declared.METHODS[name] = name
            if isinstance(member, _Binding | _Property):
                continue
            if isinstance(member, property):
                setter = member.fset and _held(f"{name}=", member.fset)
                setattr(kind, name, _Property(_held(name, member.fget), setter, member.fdel))
            elif callable(member) and not isinstance(member, staticmethod):
                wrap_methods(kind, [name], _held)
            else:
                setattr(kind, name, _Binding(name, member))
        wrap_methods(kind, ("__getattribute__", "__getattr__"), _wrap_getattribute)

    for_each_subclass(declared, hook)
    return Declared


def _held(name: str, method: Any, shape: Any = None) -> Method:
    wrapper = shadowed(partial(_find, name=name), name, method, shape or method)
    # The store may use what a decorator gave its method, such as `cache_clear`.
    vars(wrapper).update({each: getattr(method, each) for each in dir(method) if each[0] != "_"})
    return wrapper


def _wrap_getattribute(_: str, get: Method) -> Method:
    """Wrap attribute look-up, to catch methods that are set on the object and not its class."""

    def get_held(store: Any, name: str) -> Any:
        found = get(store, name)
        if type(found) not in _FUNCTIONS or name[0] == "_" or not _find(store):
            return found
        if hasattr(type(store), name) and name not in getattr(store, "__dict__", ()):
            return found
        held = shadowed(_find, name, lambda _, /, *args, **kwargs: found(*args, **kwargs), found)
        return wraps(found)(_OwnFunction(held, store))

    return get_held


class _OwnFunction(partial[Any]):
    """A wrapped function that is set on one object. It compares and pickles like the original."""

    __wrapped__: Method

    def __eq__(self, other: object) -> bool:
        return other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.__wrapped__,)


class _Property(property):
    """A property that is a load. Setting it is a save."""


class _Binding:
    """A wrapped method that binds in its own way, such as a class method or a static one."""

    def __init__(self, name: str, member: Any) -> None:
        function = getattr(member, "__func__", None) or getattr(member, "func", member)

        @wraps(function)
        def call(store: Any, /, *args: Any, **kwargs: Any) -> Any:
            holders = (None, store) if isinstance(store, type) else (store, type(store))
            return member.__get__(*holders)(*args, **kwargs)

        self._call = _held(name, call, function)

    def __get__(self, store: Any, kind: type | None = None) -> Method:
        return MethodType(self._call, kind if store is None else store)


def _find(store: Any, name: str = "") -> type[Shadow] | None:
    """Find the object's declaration, or else that of its nearest class that covers `name`."""
    holders = store.__mro__ if isinstance(store, type) else (store, *type(store).__mro__)
    shadows = filter(None, (_declared.get(id(each)) for each in holders))
    return next((each for each in shadows if not name or name.rstrip("=") in each.METHODS), None)


class _Declared(Shadow):
    """A declared store. Nothing is known of how it works, so only the trace can answer a load."""

    IN_TOOLS, LEARNS_FROM_SAVES = True, False
    READ: ClassVar[tuple[str, ...]]

    def set_up(self) -> None:
        self.latest: dict[bytes, Any] = {}  # for a load that is made more often than recorded

    @classmethod
    def is_load(cls, name: str) -> bool:
        is_named = any(fnmatchcase(name, each) for each in cls.READ) and name[-1] != "="
        return is_named or name in _OPERATOR_LOADS

    @classmethod
    def is_save(cls, name: str, args: tuple[Any, ...]) -> bool:
        return not (cls.is_load(name) or name in _BLOCKS)

    def act(self, use: Use, name: str, args: Any, kwargs: Any) -> Any:
        if self.is_load(name):
            return _load(self, use, name, args, kwargs)
        return _save(self, use, name)


def _load(shadow: _Declared, use: Use, name: str, args: Any, kwargs: Any) -> Any:
    given = {"args": list(args) or None, **kwargs}
    with suppress(TypeError, ValueError, AttributeError):
        method = inspect.unwrap(getattr(type(shadow.store), name))
        _, *named = inspect.signature(method).bind(None, *args, **kwargs).arguments.items()
        given = dict(named)
    if isinstance(use.real, MappingView):
        use.real = [*use.real]  # type: ignore[misc]
    key = {field: it if _encoded(it) else type(it).__name__ for field, it in given.items()}
    place = values.dump([name, key])
    found = shadow.latest[place] = use.load(
        name, key, shadow.latest.get(place, UNKNOWN), same=lambda *_: False
    )
    return shadow.copy(found)


def _save(shadow: _Declared, use: Use, name: str) -> Any:
    """Record or skip a save.

    The trace keeps only a small result, such as a new id, and nothing of what was saved.
    """
    store = shadow.store
    kind = store if isinstance(store, type) else type(store)
    if isinstance(use.real, kind):
        _declare(use.real, type(shadow))
        use.real = _ITSELF
    elif any(hasattr(type(use.real), each) for each in ("__await__", *_ENTERING)):
        use.real = _UNFINISHED
    elif use.real is not UNKNOWN and not 0 < len(_encoded(use.real)) <= _LARGEST_RECEIPT:
        use.real = None
    found = use.load(name, {}, None, same=lambda _, real: real is None and not use.returns)
    if not use.answers:
        return None
    method = inspect.unwrap(outer := getattr(kind, name, _save))
    is_lazy = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
    may_be_awaited = inspect.iscoroutinefunction(method) and not inspect.iscoroutinefunction(outer)
    if is_lazy or found == _UNFINISHED or (may_be_awaited and found is None and not use.returns):
        return _Nothing(store)
    gives = str(getattr(method, "__annotations__", {}).get("return")).strip("'").split(".")[-1]
    if found != _ITSELF and gives not in (kind.__name__, "Self") and name not in _ENTERING:
        return found
    # A class method such as `connect` was skipped, so return an uninitialised store.
    return object.__new__(kind) if store is kind else store


class _Nothing(nullcontext[Any]):
    """The result of a skipped save that the agent iterates, enters or awaits."""

    def __iter__(self) -> Any:
        return iter(())

    __await__ = __iter__


def _encoded(value: Any) -> bytes:
    with suppress(Exception):
        return values.dump(value)
    return b""
