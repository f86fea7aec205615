"""A test of two sides on paired trials, whose error rate holds however often it is read.

Each claim is tested by betting on it, and is accepted once the wealth has grown `1 / ALPHA` times.
If the claim is false, the chance that this ever happens is at most `ALPHA` (Ville's inequality).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["better", "no_worse", "worse", "undecided"]

ALPHA = 0.025
# The shares of the wealth to bet. Large bets suit a large difference, and small bets a small one.
_STAKES = (0.05, 0.15, 0.3, 0.55, 0.9)
_ENOUGH = math.log(1 / ALPHA)
_MOST_GROWTH = 1000.0


@dataclass
class Pairs:
    """Pairs of trials by how they ended."""

    both_pass: int = 0
    both_fail: int = 0
    only_a_passes: int = 0
    only_b_passes: int = 0
    # Pairs with a verdict on one side only, counted by the worst outcome that B could have had.
    possible_losses: int = 0
    possible_draws: int = 0
    no_verdict: int = 0

    def add(self, a: bool | None, b: bool | None) -> None:
        """Count a pair. Each argument is whether that side passed, or None for no verdict."""
        if a is None and b is None:
            self.no_verdict += 1
        elif a is None or b is None:
            self.possible_losses += a is True or b is False
            self.possible_draws += a is False or b is True
        else:
            self.both_pass += a and b
            self.both_fail += not (a or b)
            self.only_a_passes += a and not b
            self.only_b_passes += b and not a

    @property
    def draws(self) -> int:
        return self.both_pass + self.both_fail

    @property
    def complete(self) -> int:
        return self.draws + self.only_a_passes + self.only_b_passes

    @property
    def none_passed(self) -> bool:
        return self.complete == self.both_fail

    @property
    def one_sided(self) -> int:
        return self.possible_losses + self.possible_draws

    @property
    def total(self) -> int:
        return self.complete + self.one_sided + self.no_verdict

    @property
    def difference(self) -> float | None:
        """B's pass rate less A's, over the complete pairs."""
        return (self.only_b_passes - self.only_a_passes) / self.complete if self.complete else None

    def is_above(self, value: float, times: float = 1) -> bool:
        """Whether the difference is shown to be above `value`, or would be by `times` the pairs."""
        losses = self.only_a_passes + self.possible_losses
        held = self.possible_draws if value > 0 else 0  # they may lose a bet, and never win one
        return _wins(self.only_b_passes, self.draws + held, losses, value, times)

    def is_below(self, value: float, times: float = 1) -> bool:
        return _wins(self.only_a_passes, self.draws, self.only_b_passes, -value, times)

    def interval(self) -> tuple[float, float]:
        """The 95% interval for the difference, which is valid whenever the test is stopped."""
        return _last(self.is_above), -_last(lambda value: self.is_below(-value))


@dataclass
class SequentialTest:
    """A test of B against A. Add pairs in the order that they started, until `is_settled`."""

    margin: float
    pairs: Pairs = field(default_factory=Pairs)
    _within_margin: bool = False

    def add(self, a: bool | None, b: bool | None) -> None:
        self.pairs.add(a, b)
        self._within_margin = self._within_margin or self.pairs.is_above(-self.margin)

    @property
    def verdict(self) -> Verdict:
        pairs = self.pairs
        if pairs.none_passed:  # matching a side that always fails proves nothing
            return "undecided"
        if pairs.is_above(0):
            return "better"
        if pairs.is_below(0) and not (self._within_margin and self._seems_within_margin):
            return "worse"
        return "no_worse" if self._within_margin else "undecided"

    @property
    def is_settled(self) -> bool:
        """Whether the comparison can stop.

        It goes on while a loss may yet prove within the margin, or a gain seems beyond it.
        """
        match self.verdict:
            case "worse":
                return not self._seems_within_margin
            case "no_worse":
                return (self.pairs.difference or 0) <= self.margin
            case verdict:
                return verdict == "better" or (self._within_margin and self.pairs.none_passed)

    def pairs_needed(self) -> int | None:
        """The number of further pairs like these that would give a verdict, or None if too many."""
        pairs, times = self.pairs, 1.0
        while not pairs.none_passed and (times := times * 1.05) < _MOST_GROWTH:
            if pairs.is_above(-self.margin, times) or pairs.is_below(0, times):
                return math.ceil(pairs.total * (times - 1))
        return None

    @property
    def _seems_within_margin(self) -> bool:
        return (self.pairs.difference or 0) > -self.margin


def _wins(gains: int, draws: int, losses: int, value: float, times: float) -> bool:
    """Whether betting that the mean of these +1, 0 and -1 is above `value` has won enough."""
    logs = [
        times
        * sum(
            count * math.log1p(stake * (outcome - value) / (1 + value))
            for outcome, count in ((1, gains), (0, draws), (-1, losses))
        )
        for stake in _STAKES
    ]
    most = max(logs)
    return most + math.log(sum(math.exp(each - most) for each in logs) / len(logs)) >= _ENOUGH


def _last(holds: Callable[[float], bool]) -> float:
    """The highest value from -1 to 1 for which `holds` is true, or -1."""
    low, high = -1.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
