"""Keep workers busy while only a few traces wait in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from dejarun.errors import TraceError
from dejarun.results import Finding
from dejarun.workers.interface import WorkerFailure

C = TypeVar("C")
R = TypeVar("R")


def in_order(
    cases: Iterable[C],
    start: Callable[[C], Future[R | WorkerFailure]],
    *,
    ahead: int,
    stopped: Callable[[], R | None],
    failed: Callable[[Finding], R],
) -> Iterator[tuple[C, R]]:
    """Each case with its result, once `ahead` later ones are started too.

    Once `stopped` gives a result, that is the result of each case that no worker has taken.
    """

    def begin(case: C) -> Future[R | WorkerFailure] | R:
        try:
            return stopped() or start(case)
        except TraceError as error:
            return failed(Finding("trace_unreadable", "breaking", str(error)))

    def finish(case: C, pending: Future[R | WorkerFailure] | R) -> tuple[C, R]:
        if not isinstance(pending, Future):
            return case, pending
        result = stop if (stop := stopped()) and pending.cancel() else pending.result()
        if isinstance(result, WorkerFailure):
            return case, failed(result.finding("breaking"))
        return case, result

    waiting: deque[tuple[C, Future[R | WorkerFailure] | R]] = deque()
    for case in cases:
        waiting.append((case, begin(case)))
        if len(waiting) > ahead:
            yield finish(*waiting.popleft())
    while waiting:
        yield finish(*waiting.popleft())
