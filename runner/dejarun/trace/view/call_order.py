"""The order in which to read a trace's calls, which is not always the one they began in."""

from collections import defaultdict, deque
from itertools import combinations, groupby

from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Call, Trace


class _Tree:
    def __init__(self, trace: Trace) -> None:
        self.children: dict[int, list[Call]] = defaultdict(list)
        numbers = {call.n for call in trace.calls}
        for call in trace.calls:
            self.children[call.parent if call.parent in numbers else 0].append(call)
        self.writes = trace.writes()


def reading_order(trace: Trace, like: Trace | None = None) -> list[int]:
    """Each call's number, followed by those of the calls inside it.

    Calls whose order is chance take the one that they have in `like`, so that it is no difference.
    """
    tree, model = _Tree(trace), _Tree(like) if like else None
    order: list[int] = []
    twins = {0: 0}
    waiting = [0]
    while waiting:
        order.append(n := waiting.pop())
        children = tree.children[n]
        if model and n in twins:
            found = _twins(children, model.children[twins[n]])
            twins |= {mine: twin.n for mine, twin in found.items()}
            turns = (list(calls) for _, calls in groupby(children, lambda call: call.turn))
            children = [call for turn in turns for call in _rearranged(turn, found, tree.writes)]
        waiting += [call.n for call in reversed(children)]
    return order[1:]


def _twins(mine: list[Call], theirs: list[Call]) -> dict[int, Call]:
    def key(call: Call) -> tuple[int, str, bytes]:
        return call.turn, call.name, canonical(call.args)

    unpaired: dict[tuple[int, str, bytes], deque[Call]] = defaultdict(deque)
    for call in theirs:
        if call.effect != "model":
            unpaired[key(call)].append(call)
    others = (call for call in mine if call.effect != "model")
    return {call.n: equal.popleft() for call in others if (equal := unpaired[key(call)])}


def _rearranged(calls: list[Call], twins: dict[int, Call], writes: set[int]) -> list[Call]:
    paired = [call for call in calls if call.n in twins]
    wanted = sorted(paired, key=lambda call: twins[call.n].n)
    if wanted == paired:
        return calls
    for first, second in combinations(paired, 2) if writes else ():
        one, other = twins[first.n], twins[second.n]
        moved = one.n > other.n and (first.n in writes or second.n in writes)
        if moved and not (_side_by_side(first, second) or _side_by_side(other, one)):
            return calls
    moving = iter(wanted)
    return [next(moving) if call.n in twins else call for call in calls]


def _side_by_side(earlier: Call, later: Call) -> bool:
    return earlier.lane != later.lane or earlier.until >= later.n
