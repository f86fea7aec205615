"""False alarms and delays of all of an eval's tests together, with real mixes of actions.

    python -m benchmarks.action_simulation [--years 100] [--drops 100] [--seed 1]

The suites are those of drift_simulation. Each case, and each of ten reference runs, also draws its
first action from the four trials of one public airline task. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
from collections import Counter, defaultdict, deque
from itertools import count, islice

from benchmarks.drift_simulation import (
    BASELINE_NIGHTS,
    CHANGES,
    TARGETS,
    TRIALS,
    new_suite,
    ninetieth,
    shifted,
    wait_for,
)
from dejarun.drift import HISTORY, RunCounts, assess
from dejarun.drift.actions import CALL, TEXT, ActionState, RunActions, assess_actions
from dejarun.drift.state import covered
from tests.support import tau

REFERENCES = 10
LEAVING = 0.1  # the share of trials with no verdict


def action_mixes():
    """What a task's four trials did in the same one of their turns."""
    mixes = defaultdict(list)
    for run in (run for run in tau.runs() if run["suite"] == "tau-airline"):
        for turn, message in enumerate(m for m in run["messages"] if m["role"] == "assistant"):
            names = [call["function"]["name"] for call in message.get("tool_calls") or []]
            mixes[run["task_id"], turn].append(CALL + names[0] if names else TEXT)
    return [mix for mix in mixes.values() if len(mix) == 4]


def nights(rng, rates, mixes):
    """For each night: trials passed, trials with no verdict, and first actions, by case."""
    while True:
        passed = {str(n): (hits(rng, rate), TRIALS) for n, rate in enumerate(rates)}
        left = {case: (hits(rng, LEAVING), TRIALS) for case in passed}
        yield passed, left, {str(n): Counter(rng.choices(m, k=TRIALS)) for n, m in enumerate(mixes)}


def hits(rng, rate):
    return sum(rng.random() < rate for _ in range(TRIALS))


def all_tests():
    """Put together as an eval's history does."""
    runs, ids, actions, states = deque(maxlen=HISTORY), count(1), ActionState(), {}

    def alarmed(night):
        runs.append((next(ids), *night))
        verdicts = assess_actions([RunActions(r[0], r[3]) for r in runs], 365, actions, {})
        odd = actions.passing_disturbances([run[0] for run in runs])
        for signal in (1, 2):
            counts = [RunCounts(r[0], r[signal], covered(odd, r[0], r[signal])) for r in runs]
            verdicts[signal] = assess(counts, 365, states.get(signal), rising=signal == 2)
            states[signal] = verdicts[signal].state
        return any(verdict.status == "confirmed" for verdict in verdicts.values())

    return alarmed


def after_baseline(rng, every_mix):
    alarmed, rates = all_tests(), new_suite(rng)
    mixes = rng.sample(every_mix, len(rates) + REFERENCES)
    for night in islice(nights(rng, rates, mixes), BASELINE_NIGHTS):
        alarmed(night)
    return alarmed, rates, mixes


def false_alarms(rng, every_mix, years):
    alarms = 0
    for _ in range(years):
        (alarmed, rates, mixes), ringing = after_baseline(rng, every_mix), False
        for night in islice(nights(rng, rates, mixes), 365):
            was_ringing, ringing = ringing, alarmed(night)
            alarms += ringing and not was_ringing
    return alarms / years


def delay(rng, every_mix, drops, change):
    waits = []
    for _ in range(drops):
        alarmed, rates, mixes = after_baseline(rng, every_mix)
        if change not in CHANGES:
            mixes = [[TEXT]] * len(mixes)
        else:
            rates = shifted(rates, -CHANGES[change]) if CHANGES[change] else [0.0, *rates[1:]]
        waits.append(wait_for(True, alarmed, nights(rng, rates, mixes)))
    return ninetieth(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=100)
    parser.add_argument("--drops", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options, mixes, figures = parser.parse_args(), action_mixes(), {}
    rng, targets = random.Random(options.seed), TARGETS | {"only text": 2}
    for name in [*CHANGES, "only text", "false alarms a year"]:
        if name == "false alarms a year":
            figures[name] = false_alarms(rng, mixes, options.years)
        else:
            figures[name] = delay(rng, mixes, options.drops, name)
        print(f"{name}: {figures[name]:g} (at most {targets[name]})", flush=True)
    return int(any(figure > targets[name] for name, figure in figures.items()))


if __name__ == "__main__":
    sys.exit(main())
