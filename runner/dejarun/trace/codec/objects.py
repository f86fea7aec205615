"""Take objects apart into fields, and put them together again without running their code."""

import dataclasses
import sys
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec

from dejarun.trace.codec import http_objects

# An object of a class from these modules is stored as its text, and is safe to rebuild from it.
_TEXT_MODULES = ("pathlib", "ipaddress", "fractions", "pydantic.networks")
_TEXT_CLASSES = ("Path", "Address", "Network", "Interface", "Fraction", "Url", "Dsn")


class Parts(NamedTuple):
    """An object's fields, and what else its class needs to rebuild it."""

    fields: dict[str, Any]
    notes: dict[str, Any]


class RecordedObject(SimpleNamespace):
    """Holds the fields of an object whose class is not loaded, and encodes as that object did."""

    __slots__ = ("_notes",)
    _notes: dict[str, Any]

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(type(self).__name__)  # it may have been a key


def class_name(kind: type) -> str:
    """A class's name without its module.

    Recording as `__main__`, or moving the class, then changes no key.
    """
    return kind.__qualname__.rpartition("<locals>.")[2]


def maker_of(kind: type) -> str:
    """The library that can make a look-alike of this class, or "" if there is none."""
    if _is_pydantic(kind):
        return "pydantic"
    return "dataclasses" if dataclasses.is_dataclass(kind) else ""


def attributes(value: object) -> dict[str, Any]:
    """An object's attributes, read without running any of its own code."""
    with suppress(TypeError):
        state: Any = object.__getstate__(value)
        return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    return {}


def set_attributes(value: object, state: Mapping[str, Any]) -> None:
    """Give an object these attributes, without running any of its own code."""
    for name, item in state.items():
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item


def take_apart(value: Any) -> Parts | None:
    kind = type(value)
    if isinstance(value, Enum):
        return Parts({"value": value.value}, {})
    if isinstance(value, SimpleNamespace):
        return Parts(vars(value), getattr(value, "_notes", {}))
    if _is_pydantic(kind):
        return _pydantic_parts(value)
    if names := _field_names(kind):
        return Parts({name: getattr(value, name) for name in names if hasattr(value, name)}, {})
    if names is not None:
        return Parts({}, {})
    if _is_secret(kind):
        return Parts({"secret": value.get_secret_value()}, {})
    if _is_text(kind):
        return Parts({"text": str(value)}, {})
    fields = http_objects.take_apart(value)
    return None if fields is None else Parts(fields, {})


def _is_pydantic(kind: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(kind, main.BaseModel)


def _is_secret(kind: type) -> bool:
    return kind.__module__ == "pydantic.types" and hasattr(kind, "get_secret_value")


def _is_text(kind: type) -> bool:
    return kind.__module__.startswith(_TEXT_MODULES) and kind.__name__.endswith(_TEXT_CLASSES)


def _field_names(kind: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    if kind.__module__.startswith("langgraph.") and kind.__name__ in ("Send", "Item", "SearchItem"):
        return tuple(name for base in kind.__mro__ for name in getattr(base, "__slots__", ()))
    return kind.__struct_fields__ if issubclass(kind, msgspec.Struct) else None


def _pydantic_parts(model: Any) -> Parts:
    declared = type(model).model_fields
    fields = {name: value for name, value in vars(model).items() if name in declared}
    notes = {
        "unset": [name for name in fields if name not in model.model_fields_set],
        "private": model.__pydantic_private__,
    }
    fields |= model.__pydantic_extra__ or {}
    return Parts(fields, {key: note for key, note in notes.items() if note})


def loaded_class(module: str, name: str) -> type | None:
    """A class that is already loaded, or None.

    It looks in namespaces only, since `getattr` on a module can import.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def descendants(base: type) -> Iterator[type]:
    found, waiting = {id(base)}, [base]
    for kind in waiting:
        yield kind
        below: list[type] = type.__subclasses__(kind)
        new = [each for each in below if id(each) not in found]
        found.update(map(id, new))
        waiting += new


class ClassFinder:
    """Rebuilds recorded objects from the classes that are loaded or annotated."""

    def __init__(self, modules: Mapping[str, str], annotation: Any) -> None:
        self._modules, self._annotation = modules, annotation

    @cached_property
    def _annotated(self) -> dict[str, type]:
        """Every class that the annotation reaches, through fields and subclasses too."""
        found: dict[type, None] = {}
        waiting = [self._annotation]
        while waiting:
            hint = waiting.pop(0)
            waiting += [*typing.get_args(hint), *filter(None, [typing.get_origin(hint)])]
            if isinstance(hint, list):
                waiting += hint
            elif isinstance(hint, type) and hint not in found and hint.__module__ != "builtins":
                found[hint] = None
                waiting += _field_types(hint)
        return {class_name(kind): kind for kind in reversed(found)}

    @cached_property
    def _locals(self) -> dict[str, type]:
        """The newest class of each name that a function has defined, as it did while recording."""
        return {
            class_name(kind): kind
            for kind in descendants(object)
            if "<locals>" in kind.__qualname__
            and kind.__qualname__ in self._modules
            and self._modules.get(class_name(kind)) in (kind.__module__, "__main__")
            and not hasattr(kind, "__del__")
        }

    def _local(self, name: str, fields: tuple[str, ...]) -> type | None:
        """A class that is defined in a function, or a look-alike if that function has not run."""
        for whole, maker in self._modules.items():
            if whole.endswith(f"<locals>.{name}"):
                return self._locals.get(name) or _look_alike(name, maker, fields)
        return None

    def build(self, name: str, parts: Parts) -> Any:
        module = self._modules.get(name, "")
        kind = loaded_class(module, name)
        if kind is None or hasattr(kind, "__del__") or module == "__main__":
            kind = self._annotated.get(name, None if hasattr(kind, "__del__") else kind)
        kind = kind or self._local(name, tuple(parts.fields))
        if kind is not None:
            # If the class has changed too much to rebuild, treat it as missing.
            with suppress(TypeError, ValueError, KeyError, AttributeError):
                return _put_together(kind, parts)
        stand_in = type(name, (RecordedObject,), {"__module__": module})()
        vars(stand_in).update(parts.fields)
        stand_in._notes = parts.notes
        return stand_in


@lru_cache(maxsize=256)
def _look_alike(name: str, maker: str, fields: tuple[str, ...]) -> type | None:
    """A model or dataclass with these fields, which a framework can serialise."""
    main = sys.modules.get("pydantic.main")
    with suppress(Exception):
        if maker == "pydantic" and main:
            return type(name, (main.BaseModel,), {"__annotations__": dict.fromkeys(fields, Any)})
        if maker == "dataclasses":  # which refuses a field that is not an identifier
            return dataclasses.make_dataclass(name, [(field, Any) for field in fields])
    return None


def _field_types(kind: Any) -> list[Any]:
    if _is_pydantic(kind):
        own = [field.annotation for field in kind.model_fields.values()]
        return own + (kind.__subclasses__() if kind.model_fields else [])
    try:
        own = list(typing.get_type_hints(kind).values())
    except (NameError, TypeError):
        own = list(getattr(kind, "__annotations__", {}).values())
    return own + (kind.__subclasses__() if hasattr(kind, "__dataclass_fields__") else [])


def _put_together(kind: Any, parts: Parts) -> Any:
    fields = parts.fields
    if issubclass(kind, Enum):
        return kind(fields["value"])
    if kind is SimpleNamespace:
        return SimpleNamespace(**fields)
    if _is_pydantic(kind):
        return _pydantic_model(kind, parts)
    if _is_secret(kind):
        return kind(fields["secret"])
    if _is_text(kind):
        return kind(fields["text"])
    names = _field_names(kind)
    if names is None:
        return http_objects.put_together(kind, fields)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [(kind._field_defaults | fields)[name] for name in names])
    if issubclass(kind, msgspec.Struct):
        return kind(**fields)
    value = object.__new__(kind)
    for name, item in (_defaults(kind, fields) | fields).items():
        if name in names:
            object.__setattr__(value, name, item)
    return value


def _defaults(kind: Any, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the fields that were added after the recording, or ignored in it."""
    defaults = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in recorded:
            continue
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def _pydantic_model(kind: Any, parts: Parts) -> Any:
    # Validating again could change a value twice, or refuse a stand-in.
    declared, recorded = kind.model_fields, parts.fields
    values = {
        name: recorded[name] if name in recorded else field.get_default(call_default_factory=True)
        for name, field in declared.items()
        if name in recorded or not field.is_required()
    }
    extra = {name: value for name, value in recorded.items() if name not in declared}
    private = {
        name: attribute.default_factory() if attribute.default_factory else attribute.get_default()
        for name, attribute in kind.__private_attributes__.items()
        if attribute.default_factory or type(attribute.default).__name__ != "PydanticUndefinedType"
    } | parts.notes.get("private", {})
    model = object.__new__(kind)
    state = {
        "__dict__": values,
        "__pydantic_fields_set__": set(recorded) - set(parts.notes.get("unset", ())),
        "__pydantic_extra__": extra if kind.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private if kind.__private_attributes__ else None,
    }
    for name, value in state.items():
        if not (kind.__pydantic_root_model__ and value is None):
            object.__setattr__(model, name, value)
    return model
