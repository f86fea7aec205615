"""Records exceptions in a trace, and rebuilds them as the class that was raised."""

from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, cast

from dejarun.errors import RecordedError
from dejarun.trace.codec import decoding, http_objects, values
from dejarun.trace.codec.objects import class_name, loaded_class, take_apart
from dejarun.trace.events import Raised
from dejarun.trace.sizes import OverLimit

# State that built-in exceptions keep outside their __dict__.
_SLOTS = (
    "errno", "strerror", "filename", "filename2", "code", "value", "name", "path",
    "encoding", "object", "start", "end", "reason", "msg", "lineno", "offset", "text", "__cause__",
)  # fmt: skip
_HELD = "<exception>"
_MOST_NESTED = 3  # exceptions that hold one another may form a cycle
_ITEM = values.MAX_CHARACTERS // values.MAX_ITEMS  # what an item counts as, in characters


def describe(error: BaseException, classes: dict[str, str], depth: int = 0) -> Raised:
    """Describe an exception for the trace.

    It raises OverLimit for one that holds too much, since even building its text might never end.
    """
    if not depth:
        _size(error, {}, 3 * values.MAX_DEPTH)
    attributes = {}
    for name, value in _state(error).items():
        if value is not None or name in vars(error):
            with suppress(values.Unencodable):
                attributes[name] = _encode(value, classes, depth)
    if isinstance(error, BaseExceptionGroup):
        args = [
            error.message,
            [_as_dict(describe(inner, classes, depth)) for inner in error.exceptions],
        ]
    else:
        args = [_argument(argument, classes, depth) for argument in error.args]
    kind = type(error)
    name = error.type_name if isinstance(error, RecordedError) else class_name(kind)
    return Raised(name, kind.__module__, message_of(error), args, attributes or None)


def _state(error: BaseException) -> dict[str, Any]:
    return {name: getattr(error, name, None) for name in _slots_of(type(error))} | vars(error)


def _size(value: Any, known: dict[int, tuple[Any, int]], levels: int) -> int:
    """Measure a value against the limits.

    Unlike encoding, it goes on past a cycle or an unknown class, as str() does.
    """
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if value is None or isinstance(value, int | float) or not levels:
        return 0
    if id(value) not in known:
        known[id(value)] = value, 0
        parts = _parts(value)
        size = _ITEM * len(parts)
        for part in parts:
            if size > values.MAX_CHARACTERS:
                break
            size += _size(part, known, levels - 1)
        if size > values.MAX_CHARACTERS:
            raise OverLimit(
                f"an exception holds over {values.MAX_ITEMS:,} items "
                f"or {values.MAX_CHARACTERS:,} characters"
            )
        known[id(value)] = value, size
    return known[id(value)][1]


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    with suppress(Exception):  # what cannot be taken apart is left out of the trace too
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, BaseException):
            return [*value.args, *_state(value).values()]
        if parts := take_apart(value):
            return list(parts.fields.values())
    return ()


def message_of(error: BaseException) -> str:
    try:
        return str(error).encode(errors="backslashreplace").decode()
    except Exception:
        return type(error).__name__


def rebuild(
    raised: Raised, classes: Mapping[str, str] | None = None, near: Mapping[str, Any] | None = None
) -> BaseException:
    """Rebuild a recorded exception.

    `near` is the tool's own namespace, for a class that was recorded in `__main__`.
    """
    kind = _find_class(raised, near or {})
    if kind is not None:
        with suppress(Exception):
            error = _without_constructor(kind, raised, classes)
            if message_of(error) == raised.message:
                return error
        # Its text comes from state that was not recorded, so a subclass supplies the text.
        with suppress(Exception):
            namespace = {"__module__": kind.__module__, "__str__": lambda _: raised.message}
            return _without_constructor(type(kind.__name__, (kind,), namespace), raised, classes)
    return RecordedError(raised.message, raised.type)


def _find_class(raised: Raised, near: Mapping[str, Any]) -> type[BaseException] | None:
    found = near.get(raised.type) if raised.module == "__main__" else None
    found = found or loaded_class(raised.module, raised.type)
    if not isinstance(found, type):
        found = _subclass_named(BaseException, raised)
    return found if found and issubclass(found, BaseException) else None


def _subclass_named(base: type, raised: Raised) -> type | None:
    """Find the newest subclass with the recorded name, as for a class defined in a function."""
    subclasses: list[type] = base.__subclasses__()
    for kind in reversed(subclasses):
        if class_name(kind) == raised.type and raised.module in (kind.__module__, "__main__"):
            return kind
        if found := _subclass_named(kind, raised):
            return found
    return None


def _without_constructor(
    kind: Any, raised: Raised, classes: Mapping[str, str] | None
) -> BaseException:
    error: Any
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    if issubclass(kind, BaseExceptionGroup):
        inner = [rebuild(Raised(**member), classes) for member in raised.args[1]]
        error = built_in.__new__(kind, raised.args[0], inner)
    elif kind.__module__.startswith("pydantic_core") and kind.__name__ == "ValidationError":
        error = kind.from_exception_data("", [])
    else:
        error = built_in.__new__(kind)
        error.args = tuple(_decode(tree, classes) for tree in raised.args or [])
    slots = _slots_of(kind)
    for name, tree in (raised.attributes or {}).items():
        value = _decode(tree, classes)
        if name in slots:
            object.__setattr__(error, name, value)
        else:
            vars(error)[name] = value
    http_objects.give_a_body(error)
    return cast(BaseException, error)


def _slots_of(kind: type) -> list[str]:
    built_in = [vars(base) for base in kind.__mro__ if base.__module__ == "builtins"]
    return [name for name in _SLOTS if any(name in namespace for namespace in built_in)]


def _encode(value: Any, classes: dict[str, str], depth: int) -> Any:
    """Encode an exception's attribute.

    An exception may hold another, as URLError holds its `reason`.
    """
    if not isinstance(value, BaseException) or depth >= _MOST_NESTED:
        return values.encode(value, classes)
    return {"$object": _HELD, "fields": _as_dict(describe(value, classes, depth + 1))}


def _decode(tree: Any, classes: Mapping[str, str] | None) -> Any:
    if isinstance(tree, dict) and tree.get("$object") == _HELD:
        return rebuild(Raised(**tree["fields"]), classes)
    return decoding.decode(tree, classes)


def _argument(argument: Any, classes: dict[str, str], depth: int) -> Any:
    try:
        return _encode(argument, classes, depth)
    except values.Unencodable:
        return message_of(argument)


def _as_dict(raised: Raised) -> dict[str, Any]:
    return {name: getattr(raised, name) for name in raised.__struct_fields__}
