"""Decides which recorded change to a context is restored, and finds the edits that it would hide.

A tool's change may follow from what it found there. So a value that a replay replaces has to be the
one that the recorded tool replaced.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from msgspec import Struct, json

from dejarun.boundary.core.declarations import without_path
from dejarun.boundary.tape.bindings import Bindings
from dejarun.common.diff import ABSENT, Change
from dejarun.common.paths import JsonPath
from dejarun.trace.codec import values
from dejarun.trace.events import BEFORE, CONFIG, PASSED_OVER, Call


def ran_in_parallel(first: Call, second: Call) -> bool:
    if first.until >= second.n:
        return True
    asked_together = first.turn == second.turn > 0 and "model" not in (first.effect, second.effect)
    return asked_together and first.lane != second.lane


def _are_parallel(one: Call, other: Call) -> bool:
    return ran_in_parallel(one, other) if one.n < other.n else ran_in_parallel(other, one)


class _Replaced(Struct):
    """A value that one call replaced, or several parallel ones."""

    holder: object  # held, so that its id is not used again
    found: Any  # by the first of them to be replayed
    calls: list[Call]
    differences: list[Change]


class Restorer:
    """What one run has restored. `ignored` gives the paths that are not compared."""

    def __init__(
        self, calls: list[Call], bindings: Bindings, ignored: Callable[[], tuple[JsonPath, ...]]
    ) -> None:
        self._changers = [
            call for call in calls if call.sets and call.sets.keys() - {BEFORE, CONFIG}
        ]
        self._bindings, self._ignored = bindings, ignored
        self._setters: dict[object, tuple[object, Call]] = {}
        self._replaced: dict[object, list[_Replaced]] = {}

    def hidden_edit(self) -> tuple[Call, list[Change]] | None:
        """The first call that replaced another value than it did while recording, and how."""
        edited = (it for each in self._replaced.values() for it in each if it.differences)
        first = min(edited, key=lambda it: it.calls[0].n, default=None)
        return (first.calls[0], first.differences) if first else None

    def is_parallel(self, call: Call) -> bool:
        """Whether another call that changed something ran beside this one."""
        return any(other.n != call.n and _are_parallel(call, other) for other in self._changers)

    def is_newest(self, call: Call, holder: object, key: object) -> bool:
        """Whether this call's change to a field is the one to keep.

        Parallel calls replay in any order, and the one that ended last saw the others' changes.
        """
        _, other = self._setters.get((id(holder), key), (None, call))
        if other.sets_order > call.sets_order and _are_parallel(other, call):
            return False
        self._setters[id(holder), key] = holder, call  # held, so that its id is not used again
        return True

    def replacing(
        self, call: Call, holder: object, path: JsonPath, now: Any, shown: JsonPath = ()
    ) -> None:
        """Compare a value that is about to be replaced with the one at `path` in the recording.

        Of parallel calls, only the first to begin saw the value without the others' changes.
        `shown` is the path as the user writes it, if that is another.
        """
        recorded = (call.sets or {}).get(BEFORE)  # an older trace has none
        if recorded is None or any(step in recorded.get(PASSED_OVER, ()) for step in path[:2]):
            return
        earlier = self._replaced.setdefault((id(holder), path), [])
        if not (earlier and self._belongs_with(call, earlier[-1].calls)):
            try:
                found = now if now is ABSENT else json.decode(values.dump_state(now, {}))
            except Exception:
                found = f"<a {type(now).__name__}>"
            earlier.append(_Replaced(holder, found, [], []))
        replaced = earlier[-1]
        replaced.calls = sorted([*replaced.calls, call], key=lambda each: each.n)
        if replaced.calls[0] is call:
            pair = reduce(_member, path, recorded), replaced.found
            before, after = (self._comparable(shown or path, each) for each in pair)
            replaced.differences = self._bindings.differences(before, after)

    def _belongs_with(self, call: Call, others: list[Call]) -> bool:
        # A pool may run two of a turn's calls on one thread, and a third beside them.
        is_pooled = call.turn == others[0].turn > 0 and self.is_parallel(call)
        return is_pooled or any(_are_parallel(call, other) for other in others)

    def _comparable(self, path: JsonPath, tree: Any) -> Any:
        """Nest a value under its path, by which it is redacted, ignored and reported."""
        for step in reversed(path):
            tree = {} if tree is ABSENT else {str(step): tree}
        return reduce(without_path, self._ignored(), tree)


def _member(tree: Any, key: Any) -> Any:
    if not isinstance(tree, dict):
        return ABSENT
    (name,) = values.encode({key: None})
    return (tree["fields"] if "$object" in tree else tree).get(name, ABSENT)


class Restoring(Struct):
    """The run's `Restorer`, as the code that restores one call's changes uses it."""

    restorer: Restorer
    call: Call

    def is_parallel(self) -> bool:
        return self.restorer.is_parallel(self.call)

    def is_newest(self, holder: object, key: object) -> bool:
        return self.restorer.is_newest(self.call, holder, key)

    def replacing(self, holder: object, path: JsonPath, now: Any, shown: JsonPath = ()) -> None:
        self.restorer.replacing(self.call, holder, path, now, shown)
