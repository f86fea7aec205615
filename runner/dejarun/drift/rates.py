"""Summaries of one run's trials."""

from collections.abc import Iterable
from math import comb, fsum, sqrt

_Z = 1.959963984540054  # two-sided 95%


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
