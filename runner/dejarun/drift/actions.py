"""Whether the model's first action in each case has changed.

Each action of each case is a rate of its own for the detector, which looks for a fall. An action
can only rise where another falls, so that finds any change. Two groups are tested apart, since a
move between tools and text would cancel out in one sum.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from dejarun.drift import detector
from dejarun.drift.detector import HISTORY, DriftVerdict, RunCounts
from dejarun.drift.state import Drop, Episode, covered, dump_state, load_state

TEXT, NOTHING, CALL = "text", "nothing", "call "  # the last is followed by the tools' names

Group = Literal["tools", "text"]
_GROUPS: tuple[Group, ...] = ("tools", "text")
_PASSING = 8  # runs; a change that lasts longer is no passing disturbance


class RunActions(Struct, frozen=True):
    """One run's trials, by case and first action."""

    id: int
    cases: Mapping[str, Mapping[str, int]]


class ActionState(Struct):
    """What the test of actions remembers from one run to the next."""

    groups: dict[str, dict[str, Any]] = {}  # the detector's state for each
    blips: list[Episode] = []  # suspected changes that the next run did not repeat
    restarts: list[Episode] = []  # runs before a change that was meant

    def disturbances(self, newest: int) -> list[Episode]:
        """The runs in which a case did not behave as usual, up to `newest` where that lasts."""
        found = [*self.blips]
        for state in map(load_state, self.groups.values()):
            found += [Episode(_scope(each), each.first, each.last) for each in state.episodes]
            found += [Episode(_scope(drop), drop.since, newest) for drop in state.drops]
        return found

    def passing_disturbances(self, ids: Sequence[int]) -> list[Episode]:
        """Less those still open after so many of these runs that they may be here to stay."""
        old = ids[-_PASSING - 1] if len(ids) > _PASSING else -1
        every = self.disturbances(ids[-1])
        return [each for each in every if each.last < ids[-1] or each.first > old]

    def restart(self, group: Group, change: DriftVerdict) -> None:
        """Make this confirmed change the start of its cases' baseline."""
        state = load_state(self.groups[group])
        meant = [drop for drop in state.drops if drop.confirmed_in == change.confirmed_in]
        self.restarts += [Episode(_scope(drop), 0, drop.since - 1) for drop in meant]
        state.drops = [drop for drop in state.drops if drop not in meant]
        self.groups[group] = dump_state(state)

    def drops(self, group: Group) -> list[Drop]:
        return load_state(self.groups.get(group)).drops


def assess_actions(
    runs: Sequence[RunActions],
    runs_per_year: float,
    state: ActionState,
    recorded: Mapping[str, str],
) -> dict[Group, DriftVerdict]:
    """As `assess`, but `state` is updated in place, and a verdict's cases are for `split_key`.

    `recorded` has the action in each case's trace, which decides between equally common ones.
    """
    runs, newest = runs[-HISTORY:], runs[-1]
    state.blips = [each for each in state.blips if each.last >= runs[0].id]
    state.restarts = [each for each in state.restarts if each.last >= runs[0].id]
    runs = [_since_restart(run, state.restarts, newest.cases) for run in runs]
    before = {group: state.drops(group) for group in _GROUPS}
    totals = _totals(runs, [drop for drops in before.values() for drop in drops])
    # Else the action that stood in for a while would be seen to fall once the usual one is back.
    disturbances = state.disturbances(newest.id)
    verdicts = {}
    for group in _GROUPS:
        actions = {
            case: [action for action in seen if action.startswith(CALL) == (group == "tools")]
            for case, seen in totals.items()
        }
        counted = [_counted(run, actions, disturbances) for run in runs]
        pooled = _pooled(group, actions, totals, recorded)
        verdicts[group] = detector.assess(
            counted, runs_per_year, state.groups.get(group), pooled=pooled, follow_gains=False
        )
        state.groups[group] = verdicts[group].state
        left = {(drop.case, drop.since) for drop in state.drops(group)}
        state.blips += [
            Episode(_scope(drop), drop.since, newest.id - 1)
            for drop in before[group]
            if drop.confirmed_in is None and (drop.case, drop.since) not in left
        ]
    return verdicts


def split_key(key: str) -> tuple[str, str]:
    """The case and the action."""
    case, _, action = key.rpartition("\n")
    return case, action


def _key(case: str, action: str) -> str:
    return f"{case}\n{action}"


def _scope(of: Drop | Episode) -> str | None:
    return of.case and split_key(of.case)[0]


def _since_restart(run: RunActions, restarts: list[Episode], cases: Iterable[str]) -> RunActions:
    kept = set(cases) - covered(restarts, run.id, cases)
    return RunActions(run.id, {case: seen for case, seen in run.cases.items() if case in kept})


def _totals(runs: Sequence[RunActions], drops: list[Drop]) -> dict[str, Counter[str]]:
    """An action whose fall is open stays, however long ago it was last seen."""
    totals = defaultdict[str, Counter[str]](Counter)
    for run in runs:
        for case, seen in run.cases.items():
            total = totals[case]
            for action, count in seen.items():
                total[action] += count
    for case, action in (split_key(key) for drop in drops for key in drop.baseline):
        if case in totals:
            totals[case][action] += 0
    return totals


def _counted(run: RunActions, actions: dict[str, list[str]], odd: list[Episode]) -> RunCounts:
    # The empty key tells a run whose cases have no action in this group from one with no cases.
    counts = {"": (0, 0)} if run.cases else {}
    for case, seen in run.cases.items():
        trials = sum(seen.values())
        for action in actions[case]:
            counts[_key(case, action)] = seen.get(action, 0), trials
    unusual = covered(odd, run.id, run.cases)
    return RunCounts(run.id, counts, {_key(c, action) for c in unusual for action in actions[c]})


def _pooled(
    group: Group,
    actions: dict[str, list[str]],
    totals: dict[str, Counter[str]],
    recorded: Mapping[str, str],
) -> set[str]:
    """One action of each case, for the suite's test.

    It is chosen by totals that take in the newest runs. The test is conditional on those totals,
    so stays exact; the commonest action of the baseline alone would tend to fall by chance.
    """
    if group == "text":
        return {_key(case, TEXT) for case in actions}
    return {
        _key(case, max(calls, key=lambda a: (totals[case][a], a == recorded.get(case), a)))
        for case, calls in actions.items()
        if calls
    }
