"""Patch methods that each subclass of a framework's base class defines for itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakSet

Method = Callable[..., Any]

_wrappers: WeakSet[Method] = WeakSet()


def descendants(base: type) -> Iterator[type]:
    found, waiting = {id(base)}, [base]
    for kind in waiting:
        yield kind
        below: list[type] = type.__subclasses__(kind)
        new = [each for each in below if id(each) not in found]
        found.update(map(id, new))
        waiting += new


def for_each_subclass(base: Any, patch: Callable[[Any], None]) -> None:
    """The base, the subclasses that it has, and those that are defined later."""
    own = vars(base).get("__init_subclass__")

    def init_subclass(kind: type, /, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        patch(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    for kind in descendants(base):
        patch(kind)


def wrap_methods(kind: type, names: Iterable[str], wrap: Callable[[str, Method], Method]) -> None:
    """Those that the class has, its own or inherited, unless they are wrapped already."""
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
