"""From a history of trials to steady, suspect, confirmed or recovered."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from dejarun.drift.exact import CaseTable, least_p_value, p_value, rates
from dejarun.drift.state import Counts, DriftState, Drop, Episode, covered, dump_state, load_state

_WINDOWS = (1, 2, 4, 8)
_BASELINE = 56
_FALSE_SUSPECTS_A_YEAR = 0.5
_CONFIRMING_P = 0.1
_LEAST_DROP = 0.05 - 1e-9  # five points, whichever way the floats round
_SETTLED = 16  # runs
_SUITE_CAUTION = 0.01  # noise shared by all cases can lift a whole suite for a few runs
_LASTING = 4  # runs
_NO_TRIALS = (0, 0)

HISTORY = _BASELINE + max(_WINDOWS)  # the most runs that `assess` looks at

DriftStatus = Literal["steady", "suspect", "confirmed", "recovered"]


class RunCounts(Struct, frozen=True):
    """One run's hits and trials, by case."""

    id: int  # rises from run to run
    # Every case that the suite had, with (0, 0) for one that reached no verdict: a case that is
    # missing from the newest run was removed, and takes its drop with it.
    counts: Counts
    unusual: Collection[str] = ()  # cases whose counts in this run are no part of a baseline


class DriftVerdict(Struct, frozen=True):
    """What the detector makes of the newest run."""

    status: DriftStatus  # "recovered" is given once, on the run that ends the last confirmed drop
    state: dict[str, Any]  # JSON, for the next call
    too_short: bool  # no result could have been significant
    # The rest describe a suspect, confirmed or recovered drop.
    cases: tuple[str, ...] = ()  # the largest move first
    rates: dict[str, tuple[float, float]] = {}  # of `cases`, before and after
    whole_suite: bool = False  # if not, the rates are those of `cases` alone
    before: float | None = None
    after: float | None = None
    p: float | None = None
    since: int | None = None  # the likeliest first run of the drop, or of the recovery
    confirmed_in: int | None = None
    parts: tuple["DriftVerdict", ...] = ()  # oldest first, if the drops were confirmed apart


def assess(
    runs: Sequence[RunCounts],
    runs_per_year: float,
    state: Mapping[str, Any] | None = None,
    *,
    rising: bool = False,
    pooled: Collection[str] | None = None,
    follow_gains: bool = True,
) -> DriftVerdict:
    """Call once for each run, with the history oldest first and that run last.

    It looks for a fall in hits, or with `rising` for a rise; each keeps a state of its own.
    The suite's test adds up the `pooled` cases, by default all. With `follow_gains`, a lasting
    move the other way becomes the baseline.
    """
    known = load_state(state)
    runs = [_inverted(run) if rising else run for run in runs[-HISTORY:]]
    alpha = _FALSE_SUSPECTS_A_YEAR / (max(runs_per_year, 1) * len(_WINDOWS))
    recovered: list[Drop] = []
    if runs and runs[-1].counts:
        known, recovered = _advance(known, runs, alpha)
    usable = _outside(known.episodes, runs)
    if runs and runs[-1].counts:
        known.drops += _new_suspects(usable, known.drops, alpha, pooled)
        known.episodes += _before_gains(usable, known.drops, alpha) if follow_gains else []
    verdict = DriftVerdict(
        "steady", dump_state(known), not known.drops and _too_short(usable, alpha)
    )
    if confirmed := [drop for drop in known.drops if drop.confirmed_in is not None]:
        whole, groups = _described(verdict, "confirmed", confirmed, runs, rising), _apart(confirmed)
        parts = (_described(verdict, "confirmed", group, runs, rising) for group in groups)
        return structs.replace(whole, parts=tuple(parts)) if len(groups) > 1 else whole
    if recovered:
        return _described(verdict, "recovered", recovered, runs, rising)
    return _described(verdict, "suspect", known.drops, runs, rising) if known.drops else verdict


def _apart(confirmed: Sequence[Drop]) -> list[list[Drop]]:
    """Each later drop is news, unless the whole suite was down already."""
    groups: list[list[Drop]] = []
    for drop in sorted(confirmed, key=lambda drop: drop.confirmed_in or 0):
        last = groups[-1] if groups else []
        if any(each.case is None or each.confirmed_in == drop.confirmed_in for each in last):
            last.append(drop)
        else:
            groups.append([drop])
    return groups


def _inverted(run: RunCounts) -> RunCounts:
    counts = {case: (n - hits, n) for case, (hits, n) in run.counts.items()}
    return RunCounts(run.id, counts, run.unusual)


def _pooled(runs: Sequence[RunCounts], cases: Iterable[str]) -> dict[str, tuple[int, int]]:
    pooled = {}
    for case in cases:
        hits = trials = 0
        for run in runs:
            more_hits, more_trials = run.counts.get(case, _NO_TRIALS)
            hits, trials = hits + more_hits, trials + more_trials
        pooled[case] = hits, trials
    return pooled


def _tables(runs: Sequence[RunCounts], baseline: Counts) -> dict[str, CaseTable]:
    return {
        case: CaseTable(*now, *baseline[case])
        for case, now in _pooled(runs, baseline).items()
        if now[1] and baseline[case][1]
    }


def _against(runs: Sequence[RunCounts], baseline: Counts) -> list[CaseTable]:
    return list(_tables(runs, baseline).values())


def _fall(tables: Sequence[CaseTable]) -> float:
    before, after = rates(tables) if tables else (0.0, 0.0)
    return before - after


def _is_low(tables: Sequence[CaseTable], least_fall: float = _LEAST_DROP) -> bool:
    return _fall(tables) >= least_fall and p_value(tables) < _CONFIRMING_P


def _without(run: RunCounts, cases: Collection[str]) -> RunCounts:
    if not cases:
        return run
    return RunCounts(run.id, {c: n for c, n in run.counts.items() if c not in cases}, run.unusual)


def _outside(episodes: Sequence[Episode], runs: Sequence[RunCounts]) -> Sequence[RunCounts]:
    return [_without(run, covered(episodes, run.id, run.counts)) for run in runs]


def _splits(
    runs: Sequence[RunCounts], sizes: Sequence[int] = _WINDOWS
) -> Iterator[tuple[Sequence[RunCounts], Counts]]:
    """Each window of recent runs, with the baseline before it."""
    usual = [_without(run, run.unusual) for run in runs]
    for size in sizes:
        if size < len(runs):
            yield runs[-size:], _pooled(usual[-size - _BASELINE : -size], runs[-1].counts)


def _too_short(runs: Sequence[RunCounts], alpha: float) -> bool:
    return all(least_p_value(_against(*split)) > alpha for split in _splits(runs))


def _new_suspects(
    runs: Sequence[RunCounts],
    drops: Sequence[Drop],
    alpha: float,
    pooled: Collection[str] | None = None,
    sizes: Sequence[int] = _WINDOWS,
) -> list[Drop]:
    """Goes on beside an open drop, so that one broken case does not hide the next."""
    taken = {drop.case for drop in drops}
    found: dict[str | None, Drop] = {}
    for window, baseline in _splits(runs, sizes):
        tables = _tables(window, baseline)
        free = [case for case in tables if case not in taken]
        tests: list[tuple[str | None, list[str], float]] = [
            (case, [case], alpha / len(tables)) for case in free
        ]
        if None not in taken:
            tests.append((None, [case for case in free if pooled is None or case in pooled], alpha))
        for scope, cases, limit in tests:
            chosen = [tables[case] for case in cases]
            # A smaller fall could never be confirmed.
            if _fall(chosen) < _LEAST_DROP or (p := p_value(chosen)) > limit:
                continue
            if scope not in found or p < found[scope].p:
                frozen = {case: baseline[case] for case in cases}
                found[scope] = Drop(scope, _onset(runs, frozen), p, frozen)
    if None in found and len(found) > 1:
        # One collapsed case can pull a steady suite down. The news is then that case.
        suite = found[None]
        others = {case: n for case, n in suite.baseline.items() if case not in found}
        if _fall(_against([run for run in runs if run.id >= suite.since], others)) < _LEAST_DROP:
            del found[None]
    return list(found.values())


def _before_gains(runs: Sequence[RunCounts], drops: Sequence[Drop], alpha: float) -> list[Episode]:
    """The runs before a lasting rise. As a baseline they would understate the next fall."""
    if any(drop.case is None for drop in drops):
        return []
    flipped = [_inverted(_without(run, run.unusual)) for run in runs]
    return [
        Episode(gain.case, 0, gain.since - 1)
        for gain in _new_suspects(flipped, drops, alpha * _SUITE_CAUTION, sizes=(_LASTING,))
        if (gain.case is not None or not drops)
        and all(_is_low(_against([run], gain.baseline)) for run in flipped[-_LASTING:])
    ]


def _onset(runs: Sequence[RunCounts], baseline: Counts) -> int:
    """The start that leaves the recent runs most standard errors below the baseline."""

    def clarity(size: int) -> float:
        tables = _against(runs[-size:], baseline)
        return float(_fall(tables) * sum(table.trials for table in tables) ** 0.5)

    return runs[-max(range(1, min(max(_WINDOWS) + 1, len(runs))), key=clarity)].id


def _advance(
    known: DriftState, runs: Sequence[RunCounts], alpha: float
) -> tuple[DriftState, list[Drop]]:
    """Confirm, dismiss or end each drop in the light of the newest run."""
    newest, recovered = runs[-1], []
    state = DriftState(episodes=[each for each in known.episodes if each.last >= runs[0].id])
    for drop in sorted(known.drops, key=lambda drop: drop.case is not None):
        drop.baseline = {case: n for case, n in drop.baseline.items() if case in newest.counts}
        latest = _against([newest], drop.baseline)
        if not drop.baseline:
            recovered += [drop] if drop.confirmed_in is not None else []
        elif not latest:
            state.drops.append(drop)  # a run without a verdict is evidence of nothing
        elif drop.confirmed_in is None:
            if _is_low(latest):
                state.drops.append(structs.replace(drop, confirmed_in=newest.id))
        elif not _is_low(latest) and (back := _recovery(drop, runs, alpha, state.episodes)):
            state.episodes.append(Episode(drop.case, drop.since, back[0].id - 1))
            recovered.append(structs.replace(drop, since=back[0].id))
        else:
            state.drops.append(drop)
    return state, recovered


def _recovery(
    drop: Drop, runs: Sequence[RunCounts], alpha: float, ended: list[Episode]
) -> list[RunCounts]:
    """The runs that show the drop to be over, if any do.

    Looking like the baseline is not enough, since a few lucky runs do. The rise must be shown
    as the drop was, by a window and then by the next run alone, or else last a long time.
    A case that fell with the whole suite needs no such proof of its own to come back with it.
    """
    for episode in ended:
        if drop.case is not None and episode.case is None and drop.since <= episode.last:
            back = [run for run in runs if run.id > episode.last]
            if not _is_low(_against(back, drop.baseline)):
                return back
    if drop.case is None:
        alpha *= _SUITE_CAUTION
    during = [run for run in runs if run.id >= drop.since and _against([run], drop.baseline)]
    since_confirmed = sum(run.id > (drop.confirmed_in or 0) for run in during)
    for size in (*(window + 1 for window in _WINDOWS), _SETTLED):
        low, back = during[:-size], during[-size:]
        if size > since_confirmed or _is_low(_against(back, drop.baseline), _LEAST_DROP / 2):
            continue
        if size == _SETTLED or (
            p_value(_against(low, _pooled(back[:-1], drop.baseline))) <= alpha
            and _is_low(_against(low, _pooled(back[-1:], drop.baseline)))
        ):
            return back
    return []


def _described(
    verdict: DriftVerdict,
    status: DriftStatus,
    drops: Sequence[Drop],
    runs: Sequence[RunCounts],
    rising: bool,
) -> DriftVerdict:
    tables: dict[str, CaseTable] = {}
    for drop in sorted(drops, key=lambda drop: drop.case is not None):
        recent = [run for run in runs if run.id >= drop.since]
        tables |= _tables(recent[-_SETTLED:], drop.baseline)
    cases = {drop.case for drop in drops if drop.case is not None}
    cases |= {case for case, table in tables.items() if _is_low([table])}
    if not cases and status != "recovered":
        cases = {case for case, table in tables.items() if _fall([table]) > 0}
    ordered = sorted(cases, key=lambda c: (-_fall([tables[c]] if c in tables else []), c))

    def shown(chosen: list[CaseTable]) -> tuple[float, float]:
        before, after = rates(chosen)
        return (1 - before, 1 - after) if rising else (before, after)

    before, after = shown(list(tables.values())) if tables else (None, None)
    return structs.replace(
        verdict,
        status=status,
        cases=tuple(ordered),
        rates={case: shown([tables[case]]) for case in ordered if case in tables},
        whole_suite=any(drop.case is None for drop in drops),
        before=before,
        after=after,
        p=min(drop.p for drop in drops),
        since=min(drop.since for drop in drops),
        confirmed_in=min((d.confirmed_in for d in drops if d.confirmed_in), default=None),
    )
