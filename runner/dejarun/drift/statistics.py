"""Summaries of trials, and one-sided exact tests of whether a rate has fallen."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import comb, fsum, prod, sqrt
from typing import NamedTuple

# Dropping tails this thin keeps a suite of hundreds of cases quick, and moves no decision.
_NEGLIGIBLE = 1e-30
_Z = 1.959963984540054  # two-sided 95%


class CaseTable(NamedTuple):
    """The hits and trials of one case, now and before."""

    hits: int
    trials: int
    earlier_hits: int
    earlier_trials: int


def wilson(passes: int, n: int) -> tuple[float, float]:
    """The 95% interval for a pass rate. With no trials it could be anything."""
    if n == 0:
        return 0.0, 1.0
    centre = (passes + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * sqrt(passes * (n - passes) / n + _Z**2 / 4) / (n + _Z**2)
    return 0.0 if passes == 0 else centre - reach, 1.0 if passes == n else centre + reach


def pass_k(counts: Iterable[tuple[int, int]], k: int) -> float | None:
    """The chance that k trials of a case all pass, from each case's (passes, trials).

    Cases with fewer than k trials are left out; None if that is all of them.
    """
    chances = [comb(passes, k) / comb(n, k) for passes, n in counts if n >= k]
    return fsum(chances) / len(chances) if chances else None


def p_value(tables: Sequence[CaseTable]) -> float:
    """The chance of this few hits in total, if no case's rate has changed.

    Given its margins each table is hypergeometric, so their sum is a convolution. For one table
    this is Fisher's exact test.
    """
    observed = sum(table.hits for table in tables)
    least, chances = 0, [1.0]
    for hits, trials, earlier_hits, earlier_trials in tables:
        start, step = _hypergeometric(hits + earlier_hits, trials, earlier_trials)
        least, chances = _trimmed(least + start, _convolved(chances, step))
    return min(1.0, fsum(chances[: max(0, observed - least + 1)]))


def least_p_value(tables: Sequence[CaseTable]) -> float:
    """The smallest p-value that this many trials could give."""
    return prod(1 / comb(table.trials + table.earlier_trials, table.trials) for table in tables)


def rates(tables: Sequence[CaseTable]) -> tuple[float, float]:
    """The rates before and now. Both weight cases by their trials now, so the mix is equal."""
    trials = sum(table.trials for table in tables)
    expected = sum(table.trials * table.earlier_hits / table.earlier_trials for table in tables)
    return expected / trials, sum(table.hits for table in tables) / trials


@lru_cache(maxsize=4096)
def _hypergeometric(hits: int, now: int, earlier: int) -> tuple[int, list[float]]:
    least, ways = max(0, hits - earlier), comb(now + earlier, hits)
    possible = range(least, min(hits, now) + 1)
    return _trimmed(least, [comb(now, k) * comb(earlier, hits - k) / ways for k in possible])


def _convolved(long: list[float], short: list[float]) -> list[float]:
    if len(long) == 1:
        return [long[0] * chance for chance in short]
    result = [0.0] * (len(long) + len(short) - 1)
    for shift, weight in enumerate(short):
        end = shift + len(long)
        result[shift:end] = [a + weight * b for a, b in zip(result[shift:end], long, strict=True)]
    return result


def _trimmed(least: int, chances: list[float]) -> tuple[int, list[float]]:
    start, end = 0, len(chances)
    while chances[start] < _NEGLIGIBLE:
        start += 1
    while chances[end - 1] < _NEGLIGIBLE:
        end -= 1
    return least + start, chances[start:end]
