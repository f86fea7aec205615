"""An eval's drift tests, on its verdicts and on the model's first actions.

Each action of each case is a rate of its own. An action can only rise where another falls, so a
test for falls finds any change. Tools and text are tested apart, since a move between them would
cancel out in one sum.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from dejarun.drift.detector import HISTORY, Counts, Detector, DriftState, Drop, Episode, History

TEXT, NOTHING, CALL = "text", "nothing", "call "  # the last is followed by the tools' names

# "left_recording" counts the trials that reached a verdict, so that it falls as the others do.
Signal = Literal["pass_rate", "left_recording", "first_action.tools", "first_action.text"]
ACTIONS: tuple[Signal, ...] = ("first_action.tools", "first_action.text")

FRESH_ROUNDS = 3  # a case in doubt gets this many times its usual trials
_PASS_RATE_DOUBT_P = 0.03
_OTHER_DOUBT_P = 0.01
_TEMPORARY_RUNS = 8  # the most runs that a temporary change can last


class CaseTrials(Struct, frozen=True):
    """The counts of one case's trials in one run."""

    definition: str = ""  # the key for the history of its verdicts
    opening: str = ""  # the key for the history of its first actions
    passed: int = 0
    judged: int = 0
    tried: int = 0  # includes trials that left the recording, but not those lost to an outage
    actions: Mapping[str, int] = {}


class Run(Struct, frozen=True):
    """One run of an eval. An interrupted one has no cases."""

    id: int
    cases: Mapping[str, CaseTrials]  # by name


class WatchState(Struct):
    """What the tests remember from one run to the next."""

    signals: dict[Signal, DriftState] = {}
    blips: list[Episode] = []  # suspected changes of action that came to nothing, by opening

    def of(self, signal: Signal) -> DriftState:
        return self.signals.setdefault(signal, DriftState())

    def drops(self) -> list[Drop]:
        return [drop for state in self.signals.values() for drop in state.drops]

    def accept(self, run_id: int, is_accepted: Callable[[str], bool]) -> None:
        """Forget the drops known by that run, and the long-term baselines of accepted rates."""
        for state in self.signals.values():
            state.drops = [drop for drop in state.drops if not drop.is_known_by(run_id)]
            state.first_level = {k: n for k, n in state.first_level.items() if not is_accepted(k)}

    def restore(self, old: "WatchState", run_id: int, is_accepted: Callable[[str], bool]) -> None:
        """Put back what `accept` took out of `old`, and keep what has been found since."""
        self.blips += [each for each in old.blips if each not in self.blips]
        for signal, was in old.signals.items():
            state = self.of(signal)
            state.drops[:0] = [drop for drop in was.drops if drop.is_known_by(run_id)]
            state.episodes += [each for each in was.episodes if each not in state.episodes]
            state.first_level = {k: n for k, n in state.first_level.items() if not is_accepted(k)}
            state.first_level |= {k: n for k, n in was.first_level.items() if is_accepted(k)}


Retry = Callable[[set[str]], Mapping[str, CaseTrials]]  # runs fresh trials of the named cases

_NO_TRIALS = CaseTrials()


def watch(
    runs: Sequence[Run],
    runs_per_year: float,
    state: WatchState,
    retry: Retry,
    recorded: Mapping[str, str] = {},
) -> dict[Signal, Detector]:
    """Judge the last of the runs, and update `state`. `retry` is called at most once.

    `recorded` holds each case's recorded action, which breaks ties for the commonest action.
    """
    is_new = bool(runs and runs[-1].cases)
    runs = [run for run in runs if run.cases][-HISTORY:]
    suite = _Suite(runs, state)
    detectors = suite.action_detectors(runs_per_year, recorded)
    for detector in detectors.values() if is_new else ():
        detector.advance(_OTHER_DOUBT_P, follow_gains=False)
        suite.note_blips(detector)
    detectors = suite.verdict_detectors(runs_per_year) | detectors
    if is_new:
        detectors["pass_rate"].advance(_PASS_RATE_DOUBT_P)
        detectors["left_recording"].advance(_OTHER_DOUBT_P)
        doubted = {suite.names[key] for each in detectors.values() for key in each.in_doubt()}
        if doubted := doubted - suite.in_open_drops():
            fresh = retry(doubted).values()
            for signal, detector in detectors.items():
                detector.settle(suite.counts(signal, fresh))
            for signal in ACTIONS:
                suite.note_blips(detectors[signal])
    _assign_changes(detectors.values(), state.drops())
    return detectors


def _assign_changes(detectors: Collection[Detector], drops: Sequence[Drop]) -> None:
    """Group the confirmed drops into changes. One change can show in several signals."""
    for run in sorted({d.confirmed_in for d in drops if d.confirmed_in and not d.change}):
        earlier = [drop for drop in drops if drop.change]
        for detector in detectors:
            detector.assign(run, earlier)


def split_key(key: str) -> tuple[str, str]:
    """Split the key of an action's rate into the case's opening and the action."""
    opening, _, action = key.rpartition("\n")
    return opening, action


class _Suite:
    """The cases of the newest run, each with its trials in every run."""

    def __init__(self, runs: Sequence[Run], state: WatchState) -> None:
        self._state, self._ids = state, [run.id for run in runs]
        self._cases = runs[-1].cases if runs else {}
        self._by_definition: dict[str, list[CaseTrials]] = {}
        self._by_opening: dict[str, list[Mapping[str, int]]] = {}
        self._actions: dict[str, set[str]] = {}  # by opening
        self.names: dict[str, str] = {}  # the name of the case that each rate's key belongs to
        for name, now in self._cases.items():
            column = [run.cases.get(name, _NO_TRIALS) for run in runs]
            self._by_definition[now.definition] = [
                each if each.definition == now.definition else _NO_TRIALS for each in column
            ]
            actions = [each.actions if each.opening == now.opening else {} for each in column]
            self._by_opening[now.opening] = actions
            self._actions[now.opening] = {action for counts in actions for action in counts}
            self.names[now.definition] = name
        # An action that fell stays watched, however long ago it was last seen.
        for kept in map(state.of, ACTIONS):
            for key in (*kept.first_level, *(key for drop in kept.drops for key in drop.baseline)):
                opening, action = split_key(key)
                self._actions.get(opening, set()).add(action)
        for name, now in self._cases.items():
            self.names |= dict.fromkeys(self._keys(now.opening), name)
        state.blips = [each for each in state.blips if not runs or each.last >= runs[0].id]

    def verdict_detectors(self, runs_per_year: float) -> dict[Signal, Detector]:
        cases = self._by_definition.items()
        passed = {key: [each.passed for each in column] for key, column in cases}
        judged = {key: [each.judged for each in column] for key, column in cases}
        tried = {key: [each.tried for each in column] for key, column in cases}
        histories: dict[Signal, History] = {
            "pass_rate": History(self._ids, passed, judged),
            "left_recording": History(self._ids, judged, tried),
        }
        # Keep brief changes of action out of the baseline: an idle model may pass everything.
        old = self._ids[-_TEMPORARY_RUNS - 1] if len(self._ids) > _TEMPORARY_RUNS else -1
        keys = {case.opening: case.definition for case in self._cases.values()}
        odd = [
            Episode(each.case and keys[each.case], each.first, each.last)
            for each in self._disturbances()
            if (each.last < self._ids[-1] or each.first > old) and each.case in (None, *keys)
        ]
        return {
            signal: Detector(history, runs_per_year, self._state.of(signal), unusual=odd)
            for signal, history in histories.items()
        }

    def action_detectors(
        self, runs_per_year: float, recorded: Mapping[str, str]
    ) -> dict[Signal, Detector]:
        histories = {signal: (dict[str, list[int]](), dict[str, list[int]]()) for signal in ACTIONS}
        pooled = set()
        for opening, column in self._by_opening.items():
            totals, calls = [sum(each.values()) for each in column], []
            for key, action in self._keys(opening).items():
                hits, trials = histories[_signal_of(action)]
                hits[key], trials[key] = [each.get(action, 0) for each in column], totals
                if action.startswith(CALL):
                    calls.append((sum(hits[key]), action == recorded.get(opening), key))
            # The suite's test takes one action of each case, chosen by totals that include the
            # newest runs. The test is conditional on those totals, so it stays exact; the
            # commonest action of the baseline alone would tend to fall by chance.
            pooled |= {f"{opening}\n{TEXT}", max(calls)[2] if calls else ""}
        # Keep unusual runs out of the baseline, or an action that briefly replaced the usual one
        # would seem to fall once that is back.
        odd = [
            Episode(key, each.first, each.last)
            for each in self._disturbances()
            for key in ([None] if each.case is None else [*self._keys(each.case)])
        ]
        return {
            signal: Detector(
                History(self._ids, *series), runs_per_year, self._state.of(signal), pooled, odd
            )
            for signal, series in histories.items()
        }

    def counts(self, signal: Signal, cases: Iterable[CaseTrials]) -> Counts:
        if signal == "pass_rate":
            return {case.definition: (case.passed, case.judged) for case in cases}
        if signal == "left_recording":
            return {case.definition: (case.judged, case.tried) for case in cases}
        return {
            key: (case.actions.get(action, 0), sum(case.actions.values()))
            for case in cases
            for key, action in self._keys(case.opening).items()
        }

    def in_open_drops(self) -> set[str]:
        """The names of the cases that a confirmed drop of any signal covers."""
        drops = self._state.drops()
        return {self.names[key] for drop in drops if drop.confirmed_in for key in drop.baseline}

    def note_blips(self, detector: Detector) -> None:
        self._state.blips += map(_by_opening, detector.dismissed)
        detector.dismissed = []

    def _keys(self, opening: str) -> dict[str, str]:
        return {f"{opening}\n{action}": action for action in sorted(self._actions.get(opening, ()))}

    def _disturbances(self) -> list[Episode]:
        """The runs in which a case did not behave as usual, by its opening."""
        if not self._ids:
            return []
        found = []
        for state in map(self._state.of, ACTIONS):
            found += state.episodes
            found += [Episode(drop.case, drop.since, self._ids[-1]) for drop in state.drops]
        return [*self._state.blips, *map(_by_opening, found)]


def _signal_of(action: str) -> Signal:
    return "first_action.tools" if action.startswith(CALL) else "first_action.text"


def _by_opening(episode: Episode) -> Episode:
    return Episode(episode.case and split_key(episode.case)[0], episode.first, episode.last)
