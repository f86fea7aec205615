"""The fields of the user's deps or context that a tool changed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dejarun.boundary.core.declarations import assign
from dejarun.trace.codec import values

_LARGEST = 2**18  # bytes of one field
_unwatched: set[tuple[type, Any]] = set()  # so that a large field is not encoded on every call


class ChangedFields:
    """Fields that cannot be recorded, such as a connection, are passed over."""

    def __init__(self, name: str, holder: Any) -> None:
        self._name, self._holder = name, holder

    def watch(self) -> Callable[[], dict[str, Any]]:
        before = self._encoded()

        def changed() -> dict[str, Any]:
            fields = self._fields()
            found = {
                key: fields[key] for key, it in self._encoded().items() if before.get(key) != it
            }
            # Nested, so that a field with a secret's name is still known as one.
            return {self._name: found} if found else {}

        return changed

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None:
        if self._holder is not None:
            for key, value in recorded.get(self._name, {}).items():
                if is_newest(self._holder, key):
                    assign(self._holder, key, value)

    def _fields(self) -> dict[Any, Any]:
        holder = self._holder
        if isinstance(holder, Mapping):
            return dict(holder)
        names = getattr(holder, "__dict__", None) or getattr(holder, "__slots__", ())
        return {name: getattr(holder, name, None) for name in list(names) if name[0] != "_"}

    def _encoded(self) -> dict[Any, bytes]:
        encoded = {}
        for key, value in self._fields().items():
            if (type(self._holder), key) not in _unwatched:
                with suppress(Exception):
                    encoded[key] = values.dump(value)
                    if len(encoded[key]) > _LARGEST:
                        del encoded[key]
                        _unwatched.add((type(self._holder), key))
        return encoded
