"""Keep workers busy while only a few traces wait in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

C = TypeVar("C")
P = TypeVar("P")


def submitted_ahead(
    cases: Iterable[C], submit: Callable[[C], P], ahead: int
) -> Iterator[tuple[C, P]]:
    """Each case in order with what `submit` gave, once `ahead` later ones are submitted too."""
    waiting: deque[tuple[C, P]] = deque()
    for case in cases:
        waiting.append((case, submit(case)))
        if len(waiting) > ahead:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
