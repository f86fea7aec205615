"""False alarms, delays and extra trials of all of an eval's drift tests together.

    python -m benchmarks.drift_simulation [--years 100] [--drops 200] [--seed 1] [FIGURE ...]

Each case, and each of ten reference runs, draws its first action from the four trials of one turn
of a public airline task. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
from collections import Counter, defaultdict, deque
from functools import partial

from dejarun.drift import HISTORY
from dejarun.drift.watch import CALL, FRESH_ROUNDS, TEXT, CaseTrials, Run, WatchState, watch

TRIALS = 3
REFERENCES = 10
LEAVING = 0.1  # the share of trials with no verdict
BASELINE_NIGHTS = 28
LONGEST_WAIT = 30
NIGHTLY_SD = 0.026
CHANGES = {"-10 points": 0.10, "-20 points": 0.20, "one case collapses": "one", "only text": "text"}
# The most that each figure may be. Delays are nights, at the 90th percentile.
TARGETS = {
    "-10 points": 6,
    "-20 points": 1,
    "one case collapses": 2,
    "only text": 2,
    "slide": 365,
    "false alarms a year": 0.1,
    "extra trials": 0.25,
    "false alarms a year, with shared noise": 0.5,
}


def action_mixes():
    """What a task's four trials did in the same one of their turns."""
    from tests.support import tau  # which needs the public data

    mixes = defaultdict(list)
    for run in (run for run in tau.runs() if run["suite"] == "tau-airline"):
        for turn, message in enumerate(m for m in run["messages"] if m["role"] == "assistant"):
            names = [call["function"]["name"] for call in message.get("tool_calls") or []]
            mixes[run["task_id"], turn].append(CALL + names[0] if names else TEXT)
    return [mix for mix in mixes.values() if len(mix) == 4]


def pass_rates(rng):
    """A third of the cases always pass, a tenth hardly ever do, and the rest are mixed."""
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


class Suite:
    """A simulated eval with a month of history, under the product's own tests."""

    def __init__(self, rng, every_mix, noise=0.0):
        self.rng, self.noise = rng, noise
        self.rates = self.first_rates = pass_rates(rng)
        self.mixes = self.first_mixes = rng.sample(every_mix, len(self.rates) + REFERENCES)
        self.runs, self.state = deque([Run(0, {})], maxlen=HISTORY), WatchState()
        self.usual = self.fresh = 0  # trials
        for _ in range(BASELINE_NIGHTS):
            self.night()

    def change(self, how):
        if how == "text":
            self.mixes = [[TEXT]] * len(self.mixes)
        else:
            first = self.first_rates
            self.rates = [0.0, *first[1:]] if how == "one" else shifted(first, -how)

    def night(self):
        """Runs the eval once, and says whether an alert is open."""
        rates = shifted(self.rates, self.rng.gauss(0, self.noise)) if self.noise else self.rates
        names = [str(n) for n in range(len(self.mixes))]
        self.usual += TRIALS * len(names)
        self.runs.append(Run(self.runs[-1].id + 1, self._trials(rates, TRIALS, names)))
        watch(self.runs, 365, self.state, partial(self._retry, rates))
        return any(drop.confirmed_in for each in self.state.signals.values() for drop in each.drops)

    def nights_until(self, alarmed, most=LONGEST_WAIT):
        return next((n for n in range(1, most + 1) if self.night() == alarmed), float("inf"))

    def _retry(self, rates, names):
        self.fresh += FRESH_ROUNDS * TRIALS * len(names)
        return self._trials(rates, FRESH_ROUNDS * TRIALS, sorted(names))

    def _trials(self, rates, count, names):
        """The pass rate has `count` verdicts to go by, and the share with no verdict its own."""
        rng, found = self.rng, {}
        for name in names:
            actions = Counter(rng.choices(self.mixes[int(name)], k=count))
            judged = count if int(name) < len(rates) else 0
            passed = sum(rng.random() < rates[int(name)] for _ in range(judged))
            left = sum(rng.random() < LEAVING for _ in range(judged))
            found[name] = CaseTrials(name, name, passed, judged, judged + left, actions)
        return found


def ninetieth(values):
    return sorted(values)[-(-len(values) * 9 // 10) - 1]


def quiet_years(new_suite, years, noise):
    """False alarms a year, each counted when it starts, and the share of extra trials."""
    alarms = usual = fresh = 0
    for _ in range(years):
        suite, ringing = new_suite(noise), False
        for _ in range(365):
            was_ringing, ringing = ringing, suite.night()
            alarms += ringing and not was_ringing
        usual, fresh = usual + suite.usual, fresh + suite.fresh
    suffix = ", with shared noise" * bool(noise)
    return {f"false alarms a year{suffix}": alarms / years, f"extra trials{suffix}": fresh / usual}


def delay(new_suite, drops, name):
    waits = []
    for _ in range(drops):
        (suite := new_suite()).change(CHANGES[name])
        waits.append(suite.nights_until(True))
    return {name: ninetieth(waits), f"{name}, caught on the first night": waits.count(1) / drops}


def slide(new_suite, slides):
    """The night on which a slide of 20 points over a year alerts."""
    waits = []
    for _ in range(slides):
        suite = new_suite()
        nights = (n for n in range(1, 366) if suite.change(0.2 * n / 365) or suite.night())
        waits.append(next(nights, float("inf")))
    return {"slide": ninetieth(waits), "slides caught": sum(n <= 365 for n in waits) / slides}


def recovery(new_suite, drops, name, lasting=90):
    """How many lasting drops end too soon, and the nights that they take to end once repaired."""
    early, waits = 0, []
    while len(waits) < drops:
        (suite := new_suite()).change(CHANGES[name])
        suite.noise = NIGHTLY_SD * (name != "one case collapses")
        if suite.nights_until(True) <= LONGEST_WAIT:
            early += suite.nights_until(False, lasting) <= lasting
            suite.rates, suite.noise = suite.first_rates, NIGHTLY_SD
            waits.append(suite.nights_until(False))
    return {f"{name}, ended too soon": early, f"{name}, nights to end": ninetieth(waits)}


def measures(years, drops):
    few = max(1, drops // 5)
    return {
        **{name: partial(delay, drops=drops, name=name) for name in CHANGES},
        "slide": partial(slide, slides=few),
        "quiet": partial(quiet_years, years=years, noise=0.0),
        "noisy": partial(quiet_years, years=years, noise=NIGHTLY_SD),
        **{f"end {name}": partial(recovery, drops=few, name=name) for name in [*CHANGES][:3]},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=100)
    parser.add_argument("--drops", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("only", nargs="*", metavar="FIGURE", help="such as points, slide or quiet")
    options, mixes, missed = parser.parse_args(), action_mixes(), False
    for name, measure in measures(options.years, options.drops).items():
        if not options.only or any(word in name for word in options.only):
            for label, figure in measure(
                partial(Suite, random.Random(options.seed), mixes)
            ).items():
                target = f" (at most {TARGETS[label]})" if label in TARGETS else ""
                print(f"{label}: {figure:.3g}{target}", flush=True)
                missed |= figure > TARGETS.get(label, figure)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
