"""A function's parameters: which count, how a call binds to them, and their hash."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable
from functools import cached_property
from inspect import Parameter
from typing import Any

from dejarun.boundary.core.settings import as_tuple, settings
from dejarun.common.paths import JsonPath, parse_path
from dejarun.errors import ConfigError
from dejarun.redaction.rules import rules_from
from dejarun.trace import upgrade
from dejarun.trace.codec import values

_FRAMEWORKS = ("pydantic_ai", "agents", "langgraph", "langchain", "mcp", "fastmcp")
_CONTEXTS = re.compile(r"RunContext(Wrapper)?|ToolContext|Context|(Tool)?Runtime|RunnableConfig")
# Injected parameters do not identify a call. They stay in the tool's hash, which old traces hold.
_INJECTED = re.compile(r"Injected(State|Store|ToolCallId)")
_CONTEXT_NAMES = ("tool_context", "ctx", "context", "runtime")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
UNNAMED = "more arguments"  # the key for positional arguments that match no parameter


def digest(tree: Any) -> str:
    """The hash of a prompt or schema, without the secrets in it."""
    rules = rules_from({**(settings.redact or {}), "personal": False})
    return upgrade.hash_of(values.canonical(tree), rules)


def parse_paths(given: str | Iterable[str], where: str) -> tuple[JsonPath, ...]:
    try:
        paths = tuple(parse_path(text) for text in as_tuple(given))
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from None
    if () in paths:
        raise ConfigError(f'{where}: "$" is everything. Name an argument or a part of one.')
    return paths


class Signature:
    """The parameters of a tool or agent, and which of them are left out of its traces."""

    def __init__(self, function: Callable[..., Any], ignore: tuple[JsonPath, ...], where: str):
        self.inspected = inspect.signature(function)
        self.parameters = self.inspected.parameters
        self.namespace: dict[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
        variadic = {p.kind: name for name, p in self.parameters.items() if p.kind in _VARIADIC}
        self.star = variadic.get(Parameter.VAR_POSITIONAL)
        self.double_star = variadic.get(Parameter.VAR_KEYWORD)
        self.ignore = tuple(self._anchored(path, where) for path in ignore)
        self.inner_ignore = tuple(path for path in self.ignore if len(path) > 1 or path[0] is ...)
        kinds = {p.kind for p in self.parameters.values()}
        self._simple = kinds <= {Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY}
        # If not exact, it may accept more than it shows, as when a decorator adds `timeout=`.
        self.is_exact = _shows_all(function) and Parameter.POSITIONAL_ONLY not in kinds
        self.owner = next((n for n in list(self.parameters)[:1] if n in ("self", "cls")), None)
        self._names = frozenset(self.parameters)
        self._by_position = [
            name for name, p in self.parameters.items() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD
        ]

    def _anchored(self, path: JsonPath, where: str) -> JsonPath:
        if path[0] in self.parameters or path[0] is ...:
            return path
        if self.double_star:
            return (self.double_star, *path)
        raise ConfigError(
            f'{where}: "{path[0]}" is not a parameter. There are: {", ".join(self.parameters)}.'
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments that were passed, by name. None if Python will refuse the call."""
        if self._simple and not kwargs and len(args) <= len(self._by_position):
            return dict(zip(self._by_position, args))  # noqa: B905 (the keyword doubles its cost)
        if self._simple:
            bound = dict(zip(self._by_position, args, strict=False), **kwargs)
            if len(bound) == len(args) + len(kwargs) and self._names.issuperset(kwargs):
                return bound
        try:
            bound = dict(self.inspected.bind(*args, **kwargs).arguments)
        except TypeError:
            return None if self.is_exact else self._bind_loosely(args, kwargs)
        if self.star in bound:
            bound[self.star] = list(bound[self.star])
        return bound

    def _bind_loosely(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = [name for name in self._by_position if name not in kwargs]
        rest = {UNNAMED: list(args[len(names) :])} if len(args) > len(names) else {}
        return dict(zip(names, args, strict=False)) | rest | kwargs

    def resolve(self, annotation: Any, *, extras: bool = False) -> Any:
        """Evaluate an annotation, which `from __future__ import annotations` leaves as text."""
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        try:
            return typing.get_type_hints(holder, self.namespace, include_extras=extras)["it"]
        except Exception:
            return annotation

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return {name: self.resolve(p.annotation) for name, p in self.parameters.items()}

    @cached_property
    def returns(self) -> Any:
        return self.resolve(self.inspected.return_annotation)

    def context_in(self, bound: dict[str, Any]) -> Any:
        """The context that a framework passed, if it did."""
        names = [*self._contexts, *filter(self._is_passed_context(bound), self._maybe_contexts)]
        return next((bound[name] for name in names if name in bound), None)

    def injected_in(self, bound: dict[str, Any]) -> frozenset[str]:
        """The parameters that a framework filled, besides those that are `left_out`."""
        return self.injected.union(filter(self._is_passed_context(bound), self._maybe_contexts))

    @cached_property
    def may_be_injected(self) -> bool:
        return bool(self.injected or self._maybe_contexts)

    def _is_passed_context(self, bound: dict[str, Any]) -> Callable[[str], bool]:
        return lambda name: _is_context(kind := type(bound.get(name))) or _is_adk_context(kind)

    @property
    def takes_context(self) -> bool:
        return bool(self._contexts or self._maybe_contexts)

    @cached_property
    def _maybe_contexts(self) -> list[str]:
        return [
            name
            for name, hint in self.annotations.items()
            if _is_adk_context(hint) or (name in _CONTEXT_NAMES and hint in (Parameter.empty, Any))
        ]

    @cached_property
    def marks(self) -> dict[str, str]:
        """The names of the classes that `Annotated` adds to each parameter's type."""
        found = {}
        for name, parameter in self.parameters.items():
            hint = self.resolve(parameter.annotation, extras=True)
            parts = (hint, *typing.get_args(hint))
            marks = [mark for each in parts for mark in getattr(each, "__metadata__", ())]
            kinds = [mark if isinstance(mark, type) else type(mark) for mark in marks]
            names = [base.__name__ for kind in kinds for base in kind.__mro__]
            found[name] = hint if isinstance(hint, str) else " ".join(names)
        return found

    @cached_property
    def injected(self) -> frozenset[str]:
        """The parameters that are annotated as filled by a framework."""
        marked = [name for name, marks in self.marks.items() if _INJECTED.search(marks)]
        contexts = [name for name, hint in self.annotations.items() if _is_adk_context(hint)]
        return frozenset([*marked, *contexts]) - self.left_out

    @cached_property
    def _contexts(self) -> list[str]:
        return [name for name, hint in self.annotations.items() if _is_context(hint)]

    @cached_property
    def left_out(self) -> frozenset[str]:
        ignored = [str(path[0]) for path in self.ignore if len(path) == 1]
        return frozenset([*filter(None, [self.owner]), *ignored, *self._contexts])

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The parameters' defaults, except any that cannot be recorded, such as a sentinel."""
        found = {}
        for name, parameter in self.parameters.items():
            if parameter.default is not Parameter.empty and name not in self.left_out:
                try:
                    values.encode(parameter.default)
                except values.Unencodable:
                    continue
                found[name] = parameter.default
        return found

    def schema(self) -> list[Any]:
        return [
            [
                name,
                "" if name in self.left_out else _type_text(self.annotations[name]),
                [values.encode(self.defaults[name])] if name in self.defaults else [],
            ]
            for name in self.parameters
        ]


def _shows_all(function: Callable[..., Any]) -> bool:
    plain = function.__func__ if inspect.ismethod(function) else function
    return inspect.isfunction(plain) and not vars(plain).keys() & {"__wrapped__", "__signature__"}


def _is_context(hint: Any) -> bool:
    if isinstance(hint, str):
        name = re.match(r"(?:\w+\.)*(\w*)", hint)[1]  # type: ignore[index]
        return name != "Context" and bool(_CONTEXTS.fullmatch(name))
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(hint)))
    return any(
        base.__module__.startswith(_FRAMEWORKS) and _CONTEXTS.fullmatch(base.__name__)
        for base in getattr(origin or hint, "__mro__", ())
    ) or str(hint).endswith(".RunnableConfig'>")


def _is_adk_context(hint: Any) -> bool:
    return any(
        base.__module__.startswith("google.adk.") and base.__name__ == "ReadonlyContext"
        for each in (hint, *typing.get_args(hint))
        for base in getattr(each, "__mro__", ())
    )


def _type_text(hint: Any) -> str:
    """A type's name, which is the same on every Python version and wherever it is defined."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Parameter.empty:
        return ""
    if isinstance(hint, str | typing.ForwardRef):
        return re.sub(r"\w+\.|[\s'\"]", "", getattr(hint, "__forward_arg__", str(hint)))
    if origin in (typing.Union, types.UnionType):
        return "|".join(sorted(map(_type_text, args)))
    if origin is typing.Literal:
        return f"Literal{sorted(map(repr, args))}"
    if origin is not None or isinstance(hint, list):
        return f"{_type_text(origin) if origin else ''}[{','.join(map(_type_text, args or ()))}]"
    return "None" if hint is type(None) else getattr(hint, "__name__", type(hint).__name__)
