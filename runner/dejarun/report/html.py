"""The report as one page that needs no script and loads nothing. The live pages share its look."""

import base64
import hashlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any
from urllib.parse import quote

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from dejarun.alerts.wording import NO_AGENT
from dejarun.common.results import IMPACTS
from dejarun.common.text import plural, printable, shorten
from dejarun.report import wording
from dejarun.report.model import DriftReport, Point
from dejarun.report.wording import VERSIONS, Sections, is_steady

_SIGNS = {"pass": "", "fail": "\u00d7", "stale": "s", "error": "!", "inconclusive": "?"}
_LETTERS = {"prompt": "P", "tool_schema": "T", "model": "M", "served_model": "M"}
_MOST_DATES = 5


def case_id(name: str) -> str:
    """A case's id in URLs.

    A case is often named by its trace's path, which has no place in a URL.
    """
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]


def render_report(report: DriftReport, site: str | None) -> str:
    """Render a report as HTML.

    `site` is where the live pages are, if the page should link to them.
    """
    return environment().get_template("report.html").render(report_context(report), site=site)


def report_context(report: DriftReport) -> dict[str, Any]:
    parts = Sections(report)
    return {"report": report, "parts": parts, "zone": parts.zone}


@cache
def environment(*packages: str) -> Environment:
    """The Jinja environment, with the report's templates and those of `packages`."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "dejarun.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_fit_to_show,
        auto_reload=False,
    )
    style = (files("dejarun.report") / "templates" / "style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    templates.globals.update(
        style=Markup(style),
        style_hash=digest,
        words=wording,
        signs=_SIGNS,
        plural=plural,
        impacts=IMPACTS,
        no_agent=NO_AGENT,
        case_id=case_id,
        Chart=Chart,
        live=False,
    )
    filters: dict[str, Callable[..., str]] = {
        "moment": _moment,
        "day": _day,
        "percent": "{:.0%}".format,
        "number": "{:,}".format,
        "shorten": shorten,
        "quoted": shlex.quote,
        "segment": lambda text: quote(text, safe="", errors="replace"),
    }
    templates.filters.update(filters)
    templates.tests["steady"] = is_steady
    return templates


def _fit_to_show(value: object) -> object:
    return printable(value) if type(value) is str else value


@pass_context
def _moment(context: Context, at: datetime) -> str:
    return wording.moment(at, context["zone"])


@pass_context
def _day(context: Context, at: datetime) -> str:
    return wording.day(at.astimezone(context["zone"]))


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
