"""Finding a fall in one rate, and following it from suspect to confirmed to recovered."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dejarun.drift.statistics import CaseTable, least_p_value, p_value, rates

_WINDOWS = (1, 2, 4, 8)
_BASELINE = 56  # runs
_FIRST_LEVEL = 28  # runs in a case's long-term baseline, which a slow fall is measured from
_SETTLED = 16  # runs
_LASTING = 4  # runs
_FALSE_SUSPECTS_A_YEAR = 0.5
_CONFIRMING_P = 0.1
_CASE_DOUBT_P = 0.01
_LATER_FALL_P = 0.015  # just enough for none of six trials after three of three
_SUITE_CAUTION = 0.01  # noise shared by all cases can lift a whole suite for a few runs
_SLIDE_CAUTION = 0.1
_LEAST_DROP = 0.05 - 1e-9  # five points, whichever way the floats round
# The smallest fall that counts as a slide, or that fresh trials alone can make suspect.
_LEAST_CLEAR = 0.10
_LEAST_AT_ONCE = 0.13  # fresh trials share the night's noise, so a smaller fall must last
_UNSEEN = 2.5  # a fall is detectable once its size squared, times its trials, reaches this

HISTORY = _BASELINE + max(_WINDOWS)  # the most runs that a detector looks at

Counts = Mapping[str, tuple[int, int]]  # (hits, trials) by case
Scope = str | None  # a case, or None for the whole suite
DriftStatus = Literal["steady", "suspect", "confirmed", "recovered"]


class Drop(Struct, omit_defaults=True):
    """A fall that is suspected or confirmed."""

    case: Scope
    since: int
    p: float
    baseline: dict[str, tuple[int, int]]  # frozen, as a rolling one would absorb a lasting drop
    confirmed_in: int | None = None
    fresh: dict[str, tuple[int, int]] = {}  # the trials that confirmed it on the same night
    is_slide: bool = False  # a slow fall, measured from `DriftState.first_level`
    found_in: int | None = None  # the run that first made it suspect
    change: int | None = None  # its change's id: the run that confirmed the change's first drop

    def is_known_by(self, run_id: int) -> bool:
        """Whether its change was confirmed by that run. A suspect need only have begun by then."""
        return (self.change or self.confirmed_in or self.since) <= run_id


class Episode(Struct):
    """Runs to leave out of baselines, such as those of a drop that has ended."""

    case: Scope
    first: int
    last: int


class DriftState(Struct):
    """What a detector remembers from one run to the next."""

    drops: list[Drop] = []
    episodes: list[Episode] = []
    first_level: dict[str, tuple[int, int, int]] = {}  # each case's earliest hits, trials and runs
    levelled_to: int = 0  # the last run that `first_level` has taken in


class History(Struct, frozen=True):
    """The hits and trials of each case in each run, oldest first.

    It holds only the cases of the newest run, so removing a case ends its drop.
    """

    ids: Sequence[int]
    hits: Mapping[str, Sequence[int]]
    trials: Mapping[str, Sequence[int]]

    def pooled(self, start: int, stop: int | None = None) -> dict[str, tuple[int, int]]:
        runs, trials = slice(start, stop), self.trials
        return {case: (sum(n[runs]), sum(trials[case][runs])) for case, n in self.hits.items()}

    def since(self, run_id: int) -> dict[str, tuple[int, int]]:
        return self.pooled(bisect_left(self.ids, run_id))

    def without(self, episodes: Iterable[Episode]) -> "History":
        """The same runs, with no trials where an episode covers them."""
        hits, trials = dict(self.hits), dict(self.trials)
        for each in episodes:
            start, stop = bisect_left(self.ids, each.first), bisect_left(self.ids, each.last + 1)
            for case in self.hits if each.case is None else self.hits.keys() & {each.case}:
                for series in (hits, trials):
                    old = series[case]
                    series[case] = [*old[:start], *[0] * (stop - start), *old[stop:]]
        return History(self.ids, hits, trials)

    def during(self, since: int, cases: Collection[str]) -> "History":
        """The runs from `since` on in which any of these cases had a trial."""
        tried = [series for case, series in self.trials.items() if case in cases]
        later = range(bisect_left(self.ids, since), len(self.ids))
        indexes = [n for n in later if any(series[n] for series in tried)]
        hits, trials = (
            {case: [counts[n] for n in indexes] for case, counts in series.items()}
            for series in (self.hits, self.trials)
        )
        return History([self.ids[n] for n in indexes], hits, trials)


class DriftVerdict(Struct, frozen=True):
    """The drops of one change, as of the newest run."""

    status: DriftStatus  # "recovered" is given once, on the run that ends the last confirmed drop
    cases: tuple[str, ...]  # the largest fall first
    rates: dict[str, tuple[float, float]]  # the rate of each of `cases`, before and after
    whole_suite: bool  # if not, the figures are those of `cases` alone
    overall: tuple[float, float] | None  # the rate before the drop, and the rate over `runs`
    runs: tuple[int, ...]  # the drop's latest runs in which its cases had a trial that counts
    is_whole: bool  # whether those are all the runs of the drop
    latest: float | None  # the rate in the newest run
    fresh: tuple[int, int]  # the hits and trials that confirmed it on the same night
    p: float
    since: int  # the likeliest first run of the drop, or of the recovery
    margin: int  # how many runs before `since` it may have begun
    found_in: int
    confirmed_in: int | None
    change: int | None
    is_slide: bool


class Detector:
    """The tests of one rate. They update `state` in place.

    For each new run call `advance`, then `settle` if there are fresh trials, then `assign`
    and `verdicts`.
    """

    def __init__(
        self,
        history: History,
        runs_per_year: float,
        state: DriftState,
        pooled: Collection[str] | None = None,  # the cases that the suite's test adds up; or all
        unusual: Sequence[Episode] = (),  # runs that are tested, and are no part of a baseline
    ) -> None:
        self.state, self._history, self._unusual = state, history, unusual
        self._pooled = history.hits.keys() if pooled is None else pooled
        self._alpha = _FALSE_SUSPECTS_A_YEAR / (max(runs_per_year, 1) * len(_WINDOWS))
        self._latest = history.pooled(-1)
        self._doubts: dict[Scope, Drop] = {}
        self._recovered: list[Drop] = []
        self.dismissed: list[Episode] = []  # the runs of each suspect that came to nothing
        self.risen: list[str] = []  # the cases whose lasting rise has just become their baseline
        self.too_short = False  # whether no result could have been significant

    def advance(self, doubt_p: float, *, follow_gains: bool = True) -> None:
        """Test the newest run. The suite is in doubt if that run's own p-value reaches `doubt_p`.

        With `follow_gains`, a lasting rise becomes the baseline.
        """
        state, ids = self.state, self._history.ids
        state.episodes = [each for each in state.episodes if each.last >= ids[0]]
        suite_first = sorted(state.drops, key=lambda drop: drop.case is not None)
        state.drops = [drop for drop in suite_first if self._stays_open(drop)]
        usable = self._history.without(state.episodes)
        usual = usable.without(self._unusual)
        windows = [
            _tables(usable.pooled(-size), usual.pooled(-size - _BASELINE, -size))
            for size in _WINDOWS
        ]
        self.too_short = not state.drops and all(
            least_p_value([*window.values()]) > self._alpha for window in windows
        )
        self._doubts = self._falls(windows[:1], doubt_p, case_alpha=_CASE_DOUBT_P)
        suspects = self._falls(windows, self._alpha)
        for drop in (*suspects.values(), *self._doubts.values()):
            drop.since = _onset(usable, drop.baseline)
        state.drops += suspects.values()
        state.drops += self._slides(usual)
        # An existing suspect gets fresh trials too, if this run is also low.
        for drop in state.drops:
            if drop.confirmed_in is None and _is_low(_against(self._latest, drop.baseline)):
                self._doubts[drop.case] = drop
        if follow_gains and not any(drop.case is None for drop in state.drops):
            self._follow_gains(usual)
        self._extend_first_level(usual)

    def in_doubt(self) -> set[str]:
        """The cases on which fresh trials could settle something."""
        return {case for drop in self._doubts.values() for case in drop.baseline}

    def settle(self, fresh: Counts) -> None:
        """Confirm, suspect or dismiss each doubt, on fresh trials alone."""
        state, doubts, newest = self.state, self._doubts, self._history.ids[-1]
        if not doubts:
            return
        suspects = {drop.case: drop for drop in state.drops if drop.confirmed_in is None}
        state.drops = [drop for drop in state.drops if drop.confirmed_in is not None]
        for scope, drop in [*suspects.items()]:
            tables = _against(fresh, drop.baseline)
            enough = 2 * sum(self._latest[case][1] for case in drop.baseline)
            if sum(table.trials for table in tables) >= enough > 0 and not _is_low(tables):
                self.dismissed.append(Episode(scope, suspects.pop(scope).since, newest))
        baseline = {case: n for drop in doubts.values() for case, n in drop.baseline.items()}
        window, case_alpha = _tables(fresh, baseline), self._alpha / len(self._latest)
        falls = self._falls([window], self._alpha, _LEAST_CLEAR, case_alpha)
        if falls and None in doubts and _is_due_to(falls, _tables(fresh, doubts[None].baseline)):
            suspects.pop(None, None)
        for scope, drop in falls.items():
            if doubt := doubts.get(scope, doubts.get(None)):
                drop.since, drop.is_slide = doubt.since, doubt.is_slide
                drop.found_in = doubt.found_in
                if _fall(_against(fresh, drop.baseline)) >= _LEAST_AT_ONCE:
                    drop.confirmed_in, drop.fresh = newest, {c: fresh[c] for c in drop.baseline}
                suspects[scope] = drop
        state.drops += suspects.values()

    def assign(self, confirmed_in: int, earlier: Sequence[Drop]) -> None:
        """Add the drops that a run confirmed to the latest open change, or start a new change.

        One change can take several runs to show in all of its cases. So a drop is a new change only
        if its cases are clearly lower now than they were after that change began.
        """
        drops = self.state.drops
        new = [drop for drop in drops if drop.confirmed_in == confirmed_in and not drop.change]
        kinds = {drop.is_slide for drop in new}
        alike = [drop for drop in earlier if drop.case is None or drop.is_slide in kinds]
        change = max((drop.change for drop in alike if drop.change), default=None)
        if new and change and self._has_fallen_since([d for d in alike if d.change == change], new):
            change = None
        for drop in new:
            drop.change = change or confirmed_in

    def verdicts(self) -> list[DriftVerdict]:
        """The present drift verdicts, of which there are none while the rate is steady.

        Each confirmed change has its own, and the oldest comes first.
        """
        drops = self.state.drops
        if changes := sorted({drop.change for drop in drops if drop.change}):
            groups = ([drop for drop in drops if drop.change == each] for each in changes)
            return [self._described("confirmed", group) for group in groups]
        if self._recovered:
            return [self._described("recovered", self._recovered)]
        return [self._described("suspect", drops)] if drops else []

    def _falls(
        self,
        windows: Iterable[Mapping[str, CaseTable]],
        alpha: float,
        least: float = _LEAST_DROP,
        case_alpha: float | None = None,
    ) -> dict[Scope, Drop]:
        """The significant falls of the suite and of each case, except where a drop is open."""
        taken = {drop.case for drop in self.state.drops}
        best: dict[Scope, tuple[float, Mapping[str, CaseTable]]] = {}
        for window in windows:
            free = {case: table for case, table in window.items() if case not in taken}
            tests: list[tuple[Scope, Mapping[str, CaseTable], float]] = [
                (case, {case: table}, case_alpha or alpha / len(window))
                for case, table in free.items()
                if table.earlier_hits / table.earlier_trials - table.hits / table.trials >= least
            ]
            suite = {case: table for case, table in free.items() if case in self._pooled}
            if None not in taken and _fall([*suite.values()]) >= least:
                tests.append((None, suite, alpha))
            for scope, tables, limit in tests:
                if (p := p_value([*tables.values()])) <= min(limit, best.get(scope, (1,))[0]):
                    best[scope] = p, tables
        if None in best and len(best) > 1 and _is_due_to(best, best[None][1]):
            del best[None]
        newest = self._history.ids[-1]
        return {
            scope: Drop(scope, newest, p, {c: t[2:] for c, t in tables.items()}, found_in=newest)
            for scope, (p, tables) in best.items()
        }

    def _has_fallen_since(self, change: Sequence[Drop], new: Sequence[Drop]) -> bool:
        """Whether the new drops' cases, or a suite that was down, fell after an earlier change."""
        groups = [{case for drop in new for case in drop.baseline}]
        start, limit = min(drop.found_in or drop.since for drop in change), _LATER_FALL_P
        for drop in self.state.drops:
            if drop.case is None and drop.change:
                # Among all the cases of a fallen suite, one or another will have some bad runs.
                groups.append(set(drop.baseline))
                start, limit = change[0].change or start, self._alpha / len(drop.baseline)
        runs = self._history.during(start, set().union(*groups))
        windows = (
            _tables(_with_fresh(runs.pooled(-size), new), runs.pooled(0, -size))
            for size in (*_WINDOWS, _SETTLED)
        )
        return any(
            p_value([table for case, table in window.items() if case in group]) <= limit
            for window in windows
            for group in groups
        )

    def _slides(self, usual: History) -> list[Drop]:
        """Find the falls from the first level that were too slow for the rolling baseline."""
        if len(usual.ids) < _FIRST_LEVEL + _SETTLED:
            return []
        level = {case: (hits, n) for case, (hits, n, _) in self.state.first_level.items()}
        window = _tables(usual.pooled(-_SETTLED), level)
        found = self._falls([window], self._alpha * _SLIDE_CAUTION, _LEAST_CLEAR).values()
        return [replace(drop, since=usual.ids[-_SETTLED], is_slide=True) for drop in found]

    def _extend_first_level(self, usual: History) -> None:
        """Add the runs that have left the windows to each case's first level.

        Until then a run may be part of a drop.
        """
        state, ids = self.state, usual.ids
        level = {case: n for case, n in state.first_level.items() if case in usual.hits}
        usual = usual.without(Episode(drop.case, drop.since, ids[-1]) for drop in state.drops)
        for index in range(bisect_left(ids, state.levelled_to + 1), len(ids) - max(_WINDOWS)):
            state.levelled_to = ids[index]
            for case, series in usual.trials.items():
                hits, trials, runs = level.get(case, (0, 0, 0))
                if runs < _FIRST_LEVEL and series[index]:
                    level[case] = hits + usual.hits[case][index], trials + series[index], runs + 1
        state.first_level = level

    def _follow_gains(self, usual: History) -> None:
        """Leave the runs before a lasting rise out of the baseline, or they would hide a fall."""
        state = self.state
        earlier = _misses(usual.pooled(-_LASTING - _BASELINE, -_LASTING))
        window = _tables(_misses(usual.pooled(-_LASTING)), earlier)
        for gain in self._falls([window], self._alpha * _SUITE_CAUTION).values():
            each_run = (_misses(usual.pooled(n, n + 1 or None)) for n in range(-_LASTING, 0))
            has_lasted = all(_is_low(_against(run, gain.baseline)) for run in each_run)
            if has_lasted and (gain.case is not None or not state.drops):
                state.episodes.append(Episode(gain.case, 0, usual.ids[-_LASTING] - 1))
                self.risen += gain.baseline
                for case in gain.baseline:
                    state.first_level.pop(case, None)

    def _stays_open(self, drop: Drop) -> bool:
        """Update a drop from the newest run, and return whether it is still open."""
        newest = self._history.ids[-1]
        for gone in sorted(drop.baseline.keys() - self._latest.keys()):
            del drop.baseline[gone]
            # If the case returns, it is held to its level before the drop.
            self.state.episodes += [Episode(gone, drop.since, newest - 1)] * bool(drop.confirmed_in)
        latest = _against(self._latest, drop.baseline)
        if not drop.baseline:
            self._recovered += [drop] if drop.confirmed_in is not None else []
            return False
        if not latest:
            return True  # a run without a verdict is evidence of nothing
        if _is_low(latest):
            drop.confirmed_in = drop.confirmed_in or newest
            return True
        if drop.confirmed_in is None:
            self.dismissed += [] if drop.is_slide else [Episode(drop.case, drop.since, newest - 1)]
            return False
        if (back := self._recovery(drop, drop.confirmed_in)) is None:
            return True
        self.state.episodes.append(Episode(drop.case, drop.since, back - 1))
        self._recovered.append(replace(drop, since=back))
        return False

    def _recovery(self, drop: Drop, confirmed_in: int) -> int | None:
        """The run in which the rate recovered from a drop, or None if it has not.

        A few lucky runs can look like the baseline. So the rise must be significant over a window
        and again in the next run, or else last a long time. A case that fell with the whole suite
        needs no such proof to recover with it.
        """
        history, baseline = self._history, drop.baseline
        for ended in self.state.episodes if drop.case is not None else ():
            fell_with_it = ended.case is None and drop.since <= ended.last
            if fell_with_it and not _is_low(_against(history.since(ended.last + 1), baseline)):
                return ended.last + 1
        alpha = self._alpha * (_SUITE_CAUTION if drop.case is None else 1)
        during = history.during(drop.since, baseline)
        for size in (*(window + 1 for window in _WINDOWS), _SETTLED):
            if size > sum(id > confirmed_in for id in during.ids):
                break
            if _is_low(_against(during.pooled(-size), baseline), _LEAST_DROP / 2):
                continue
            low = {case: n for case, n in during.pooled(0, -size).items() if case in baseline}
            low = _with_fresh(low, [drop])
            if size == _SETTLED or (
                p_value(_against(low, during.pooled(-size, -1))) <= alpha
                and _is_low(_against(low, during.pooled(-1)))
            ):
                return during.ids[-size]
        return None

    def _described(self, status: DriftStatus, drops: Sequence[Drop]) -> DriftVerdict:
        ids, since = self._history.ids, min(drop.since for drop in drops)
        drops = sorted(drops, key=lambda drop: drop.case is not None)
        baseline = {case: n for drop in drops for case, n in drop.baseline.items()}
        during = self._history.during(since, baseline)
        runs, tables = during.ids[-_SETTLED:], _tables(during.pooled(-_SETTLED), baseline)
        cases = {drop.case for drop in drops if drop.case is not None}
        cases |= {case for case, table in tables.items() if _is_low([table])}
        if not cases and status != "recovered":
            cases = {case for case, table in tables.items() if _fall([table]) > 0}
        ordered = sorted(cases, key=lambda c: (-_fall([tables[c]] if c in tables else []), c))
        latest = _against(self._latest, baseline)
        fresh = {case: n for drop in drops for case, n in drop.fresh.items()}.values()
        return DriftVerdict(
            status,
            cases=tuple(ordered),
            rates={case: rates([tables[case]]) for case in ordered if case in tables},
            whole_suite=drops[0].case is None,
            overall=rates([*tables.values()]) if tables else None,
            runs=tuple(runs),
            is_whole=bisect_left(ids, since + 1) > 0 and len(runs) == len(during.ids),
            latest=rates(latest)[1] if latest else None,
            fresh=(sum(hits for hits, _ in fresh), sum(trials for _, trials in fresh)),
            p=min(drop.p for drop in drops),
            since=since,
            margin=_margin([*tables.values()], len(runs)),
            found_in=min(drop.found_in or drop.since for drop in drops),
            confirmed_in=min((d.confirmed_in for d in drops if d.confirmed_in), default=None),
            change=drops[0].change,
            is_slide=all(drop.is_slide for drop in drops),
        )


def _is_due_to(fallen: Collection[Scope], suite: Mapping[str, CaseTable]) -> bool:
    """Whether the suite is steady apart from the fallen cases, which then explain its fall."""
    return _fall([table for case, table in suite.items() if case not in fallen]) < _LEAST_DROP


def _with_fresh(counts: Counts, drops: Iterable[Drop]) -> dict[str, tuple[int, int]]:
    """The counts, with the fresh trials that confirmed these drops added."""
    fresh = {case: n for drop in drops for case, n in drop.fresh.items()}
    more = {case: fresh.get(case, (0, 0)) for case in counts}
    return {case: (hits + more[case][0], n + more[case][1]) for case, (hits, n) in counts.items()}


def _onset(history: History, baseline: Counts) -> int:
    """The likeliest first run of a fall: from it on, the rate is most clearly low."""

    def clarity(size: int) -> float:
        tables = _against(history.pooled(-size), baseline)
        return float(_fall(tables) * sum(table.trials for table in tables) ** 0.5)

    return history.ids[-max(range(1, min(max(_WINDOWS) + 1, len(history.ids))), key=clarity)]


def _margin(tables: Sequence[CaseTable], runs: int) -> int:
    """The number of runs for which a fall of this size could have gone unnoticed."""
    evidence = _fall(tables) ** 2 * sum(table.trials for table in tables) / max(runs, 1)
    return min(int(_UNSEEN / evidence), max(_WINDOWS)) if evidence else 0


def _misses(counts: Counts) -> Counts:
    return {case: (trials - hits, trials) for case, (hits, trials) in counts.items()}


def _tables(now: Counts, baseline: Counts) -> dict[str, CaseTable]:
    """A table for each case that has trials on both sides."""
    return {
        case: CaseTable._make(now[case] + before)
        for case, before in baseline.items()
        if before[1] and case in now and now[case][1]
    }


def _against(now: Counts, baseline: Counts) -> list[CaseTable]:
    return [*_tables(now, baseline).values()]


def _fall(tables: Sequence[CaseTable]) -> float:
    before, after = rates(tables) if tables else (0.0, 0.0)
    return before - after


def _is_low(tables: Sequence[CaseTable], least_fall: float = _LEAST_DROP) -> bool:
    return _fall(tables) >= least_fall and p_value(tables) < _CONFIRMING_P
