"""How often `dejarun compare` errs, and how soon it stops, on simulated cases."""

import random
import statistics
import sys
from collections import Counter
from collections.abc import Iterator

from dejarun.drift.sequential import SequentialTest

MARGIN, MOST_PAIRS = 0.05, 500

Chances = list[tuple[float, float]]  # for each case, of a pass on side A and on side B


def compare(cases: Chances, dice: random.Random, most_pairs: int = MOST_PAIRS) -> SequentialTest:
    test = SequentialTest(MARGIN)
    while True:
        for a, b in dice.sample(cases, len(cases)):
            test.add(dice.random() < a, dice.random() < b)
            if test.is_settled or test.pairs.total == most_pairs:
                return test


def suites(gap: float) -> Iterator[tuple[str, Chances]]:
    """In each, B's pass rate is A's plus `gap`."""
    yield "50%", [(0.5, 0.5 + gap)] * 20
    yield "75%", [(0.75, 0.75 + gap)] * 20
    if gap <= 0:
        yield "100%", [(1, 1 + gap)] * 20
        broken = round(-gap * 100)
        yield "no noise", [(1, 0)] * (broken + 5) + [(0, 1)] * 5 + [(1, 1)] * (90 - broken)


def main(runs: int = 1000) -> None:
    print("| B less A | Cases | better | no_worse | worse | undecided | Median pairs |")
    print("| --- " * 7 + "|")
    for gap in (0, -MARGIN, -0.2, 0.2):
        for name, cases in suites(gap):
            dice = random.Random(f"{gap} {name}")
            tests = [compare(cases, dice) for _ in range(runs)]
            seen = Counter(test.verdict for test in tests)
            shares = (seen[each] / runs for each in ("better", "no_worse", "worse", "undecided"))
            median = statistics.median(test.pairs.total for test in tests)
            cells = [f"{gap * 100:+.0f}", name, *(f"{s:.1%}" for s in shares), f"{median:.0f}"]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
