"""Where a pass-rate chart's parts go, in percent, so that text keeps its size at any width."""

from dataclasses import dataclass
from itertools import groupby

from dejarun.report.model import Point
from dejarun.report.wording import VERSIONS

_LETTERS = {"prompt": "P", "tool_schema": "T", "model": "M", "served_model": "M"}
_MOST_DATES = 5


@dataclass(frozen=True)
class Dot:
    """A point's place on the chart."""

    point: Point
    x: float
    y: float | None  # None for a run without a verdict
    top: float
    bottom: float

    @property
    def marks(self) -> dict[str, tuple[str, str]]:
        return {name: pair for name, pair in self.point.changes.items() if name in VERSIONS}

    @property
    def letters(self) -> str:
        return "".join(dict.fromkeys(_LETTERS[name] for name in self.marks))


class Chart:
    """The shapes of one eval's pass rate."""

    def __init__(self, points: list[Point]) -> None:
        step = 100 / len(points)
        self.step = round(step, 2)
        self.dots = [_dot(point, step * (index + 0.5)) for index, point in enumerate(points)]
        stretches = groupby(self.dots, lambda dot: dot.y is not None)
        self._stretches = [list(dots) for judged, dots in stretches if judged]
        every = -(-len(points) // _MOST_DATES)
        self.dated = self.dots[::-every][::-1]

    @property
    def lines(self) -> list[str]:
        return [" ".join(f"{dot.x},{dot.y}" for dot in dots) for dots in self._stretches]

    @property
    def bands(self) -> list[str]:
        return [
            " ".join(
                [*(f"{d.x},{d.top}" for d in dots), *(f"{d.x},{d.bottom}" for d in dots[::-1])]
            )
            for dots in self._stretches
        ]


def _dot(point: Point, x: float) -> Dot:
    low, high = point.interval or (0, 0)
    y = None if point.rate is None else _height(point.rate)
    return Dot(point, round(x, 2), y, _height(high), _height(low))


def _height(rate: float) -> float:
    return round(100 * (1 - rate), 2)
