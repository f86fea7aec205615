"""False alarms and delays of the drift detector, beside two simpler rules.

    python benchmarks/drift_simulation.py [--years 100] [--drops 300] [--seed 1]

Exits 1 if the detector misses a target.
"""

import argparse
import random
import sys
from collections import deque
from itertools import count, islice

from dejarun.drift import HISTORY, RunCounts, assess
from dejarun.drift.exact import CaseTable, p_value

TRIALS = 3
BASELINE_NIGHTS = 28
LONGEST_WAIT = 30
NIGHTLY_SD = 0.026
CHANGES = {"-10 points": 0.10, "-20 points": 0.20, "one case collapses": None}
TARGETS = {
    "false alarms a year": 0.1,
    "with shared noise": 1,
    "-10 points": 10,
    "-20 points": 3,
    "one case collapses": 3,
}


def new_suite(rng):
    """Pass rates: a third always pass, a tenth hardly ever do, and the rest are mixed."""
    rates = [1.0]
    for _ in range(rng.randint(20, 30) - 1):
        kind = rng.random()
        rates.append(1.0 if kind < 0.33 else 0.05 if kind < 0.43 else rng.uniform(0.3, 0.95))
    return rates


def shifted(rates, points):
    """Moves the suite's mean by exactly `points`, keeping each rate between 0 and 1."""
    mean = sum(rates) / len(rates)
    if points <= 0:
        return [rate * (1 + points / mean) for rate in rates]
    return [rate + (1 - rate) * min(1, points / (1 - mean)) for rate in rates]


def nights(rng, rates, noise=0.0):
    while True:
        tonight = shifted(rates, rng.gauss(0, noise)) if noise else rates
        yield {
            f"case-{index}": (sum(rng.random() < rate for _ in range(TRIALS)), TRIALS)
            for index, rate in enumerate(tonight)
        }


def detector():
    runs, ids, state = deque(maxlen=HISTORY), count(), None

    def alarmed(counts):
        nonlocal state
        runs.append(RunCounts(next(ids), counts))
        verdict = assess(list(runs), 365, state)
        state = verdict.state
        return verdict.status == "confirmed"

    return alarmed


def fixed_threshold():
    week = deque(maxlen=7)

    def alarmed(counts):
        rate = sum(hits for hits, _ in counts.values()) / (TRIALS * len(counts))
        low = len(week) == 7 and rate <= sum(week) / 7 - 0.05
        week.append(rate)
        return low

    return alarmed


def nightly_test():
    earlier = deque(maxlen=56)

    def alarmed(counts):
        tables = [
            CaseTable(*now, sum(night[case][0] for night in earlier), TRIALS * len(earlier))
            for case, now in counts.items()
        ]
        earlier.append(counts)
        return p_value(tables) < 0.05

    return alarmed


RULES = {
    "5 points under the 7-night mean": fixed_threshold,
    "nightly exact test, p < 0.05": nightly_test,
    "dejarun": detector,
}


def false_alarms(rule, rng, years, noise):
    """Alarms a year, each counted when it starts, on a new suite with a month's history."""
    alarms = 0
    for _ in range(years):
        alarmed, ringing = rule(), False
        for night, counts in enumerate(
            islice(nights(rng, new_suite(rng), noise), BASELINE_NIGHTS + 365)
        ):
            was_ringing, ringing = ringing, alarmed(counts)
            alarms += ringing and not was_ringing and night >= BASELINE_NIGHTS
    return alarms / years


def changed_suite(rule, rng, points):
    """A rule that has seen the baseline nights, and the suite's rates before and after."""
    alarmed, rates = rule(), new_suite(rng)
    for counts in islice(nights(rng, rates), BASELINE_NIGHTS):
        alarmed(counts)
    return alarmed, rates, [0.0, *rates[1:]] if points is None else shifted(rates, -points)


def wait_for(wanted, alarmed, future):
    for night, counts in enumerate(islice(future, LONGEST_WAIT), 1):
        if alarmed(counts) == wanted:
            return night
    return float("inf")


def ninetieth(values):
    return sorted(values)[-(-len(values) * 9 // 10) - 1]


def delay(rule, rng, drops, points):
    waits = []
    for _ in range(drops):
        alarmed, _, after = changed_suite(rule, rng, points)
        waits.append(wait_for(True, alarmed, nights(rng, after)))
    return ninetieth(waits)


def recovery(rng, drops, points, lasting=90):
    """Of drops that last, how many resolved too soon; and nights to resolve once repaired."""
    early, waits = 0, []
    while len(waits) < drops:
        alarmed, before, after = changed_suite(detector, rng, points)
        broken = nights(rng, after, NIGHTLY_SD if points else 0.0)
        if wait_for(True, alarmed, broken) <= LONGEST_WAIT:
            held = [alarmed(counts) for counts in islice(broken, lasting)]
            early += not all(held)
            waits.append(wait_for(False, alarmed, nights(rng, before, NIGHTLY_SD)))
    return early, ninetieth(waits)


def measure(rule, seed, years, drops):
    rng = random.Random(seed)  # the same seed for each rule
    return {
        "false alarms a year": false_alarms(rule, rng, years, 0.0),
        "with shared noise": false_alarms(rule, rng, years, NIGHTLY_SD),
        **{name: delay(rule, rng, drops, points) for name, points in CHANGES.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=100)
    parser.add_argument("--drops", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(f"{'':32}", *(f"{name:>20}" for name in TARGETS))
    for name, rule in RULES.items():
        # The simple rules ring so often that a tenth of the years pins their rate down.
        years = options.years if rule is detector else max(1, options.years // 10)
        figures = measure(rule, options.seed, years, options.drops)
        print(f"{name:32}", *(f"{figure:20g}" for figure in figures.values()), flush=True)
    print(f"{'target':32}", *(f"{target:20g}" for target in TARGETS.values()))
    lasting = max(1, options.drops // 6)
    for name, points in CHANGES.items():
        early, wait = recovery(random.Random(options.seed), lasting, points)
        print(f"{name}: {early} of {lasting} resolved too soon; 90% within {wait} nights of repair")
    return int(any(figures[name] > target for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
