"""A job over many nights: its grid, its pass rate and what it spent."""

from collections import Counter
from collections.abc import Iterable
from datetime import date

from dejarun.report.model import Point, Row, Spend
from dejarun.report.period import Window
from dejarun.results import SUSPECTED, WORST_FIRST, Status
from dejarun.store import StoredRun

MOST_POINTS = 90
_RANK = {status: rank for rank, status in enumerate(WORST_FIRST)}


class Grid:
    """Each case's worst status on each night."""

    def __init__(self, nights: list[date]) -> None:
        self._columns = {night: index for index, night in enumerate(nights)}
        self.overall = Row("", [None] * len(nights), [None] * len(nights))
        self._cases: dict[str, Row] = {}

    def add(self, run: StoredRun, night: date) -> None:
        if (column := self._columns.get(night)) is None:
            return
        _lower(self.overall, column, run.status or "inconclusive", run.id)
        for case in run.result.cases if run.result else ():
            if case.name not in self._cases:
                size = len(self._columns)
                self._cases[case.name] = Row(case.name, [None] * size, [None] * size)
            _lower(self._cases[case.name], column, case.status, run.id)

    def rows(self) -> list[Row]:
        """The latest trouble first, and one of each pattern ahead of the cases that repeat it."""
        seen: Counter[tuple[int, ...]] = Counter()
        order = {}
        for case, row in self._cases.items():
            pattern = tuple(_RANK[status or "pass"] for status in reversed(row.nights))
            order[case] = (min(pattern) == _RANK["pass"], seen[pattern], pattern)
            seen[pattern] += 1
        return [self._cases[case] for case in sorted(order, key=order.__getitem__)]


def _lower(row: Row, column: int, status: Status, run: int) -> None:
    known = row.nights[column]
    if known is None or _RANK[status] <= _RANK[known]:
        row.nights[column], row.runs[column] = status, run


class PassRates:
    """An eval's runs, as the points of its chart."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._versions: dict[str, str] = {}

    def add(self, run: StoredRun) -> None:
        if not (run.result and (summary := run.result.summary)) or run.state != "finished":
            return
        changes = {
            name: (self._versions[name], version)
            for name, version in summary.versions.items()
            if self._versions.get(name, version) != version
        }
        self._versions |= summary.versions
        codes = {finding.code for finding in run.result.findings}
        point = Point(
            run.id, run.started, summary.trials, summary.pass_rate, summary.interval, None, changes
        )
        point.watched, point.idle_passes = summary.watched, summary.idle_passes
        point.pass_threshold, point.direct = summary.pass_threshold, summary.direct
        if any(each.is_drift for each in run.result.findings):
            point.drift = "confirmed"
        elif codes & set(SUSPECTED):
            point.drift = "suspect"
        self._points.append(point)

    def points(self, window: Window) -> list[Point]:
        return [point for point in self._points if point.at >= window.start][-MOST_POINTS:]


def spent(job: str, window: Window) -> tuple[Spend, Spend]:
    """What an eval spent in the period and in all. Runs by hand and killed runs count too."""
    runs = window.store.history(job, since=window.start, before=window.end, ad_hoc=True)
    costs = [(run, _spent_by(run, window)) for run in runs if run.state != "running"]
    return (
        total(cost for run, cost in costs if window.period.covers(run)),
        total(cost for _, cost in costs),
    )


def _spent_by(run: StoredRun, window: Window) -> Spend:
    if run.result and (summary := run.result.summary):
        counts = summary.trials
        trials = counts.passed + counts.failed + counts.inconclusive + counts.error
        return Spend(trials, summary.input_tokens, summary.output_tokens, summary.cost)
    return total(Spend(1, t.input_tokens, t.output_tokens) for t in window.store.trials(run.id))


def total(spends: Iterable[Spend]) -> Spend:
    whole = Spend()
    for spend in spends:
        whole.trials += spend.trials
        whole.input_tokens += spend.input_tokens
        whole.output_tokens += spend.output_tokens
        if spend.cost is not None:
            whole.cost = (whole.cost or 0) + spend.cost
    return whole
