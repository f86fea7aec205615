"""Renders the report as one self-contained page. The live pages share its templates and style."""

import base64
import hashlib
import math
import shlex
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, pass_context
from markupsafe import Markup

from dejarun.alerts.wording import NO_AGENT
from dejarun.common import document
from dejarun.common.results import IMPACTS
from dejarun.common.text import plural, printable, shorten
from dejarun.report import wording
from dejarun.report.model import DriftReport, Point
from dejarun.report.sections import Sections, replay_cases
from dejarun.report.wording import VERSIONS, case_id, is_steady

_SIGNS = {"pass": "", "fail": "\u00d7", "stale": "s", "error": "!", "inconclusive": "?"}
_LETTERS = {"prompt": "P", "tool_schema": "T", "model": "M", "served_model": "M"}
_MOST_DATES = 5


def render_report(report: DriftReport, site: str | None) -> str:
    """Render a report as HTML.

    `site` is where the live pages are, if the page should link to them.
    """
    return environment().get_template("report.html").render(report_context(report), site=site)


def report_context(report: DriftReport, *, live: bool = False) -> dict[str, Any]:
    parts = Sections(report, live=live)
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
        finalize=lambda value: printable(value) if type(value) is str else value,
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
        zip=zip,
        document=document,
        linked_cases=replay_cases,
        live=False,
    )
    filters: dict[str, Callable[..., str]] = {
        "moment": pass_context(lambda page, at: wording.moment(at, page["zone"])),
        "day": pass_context(lambda page, at: wording.day(at.astimezone(page["zone"]))),
        "percent": "{:.0%}".format,
        "number": "{:,}".format,
        "shorten": shorten,
        "quoted": shlex.quote,
        "segment": wording.segment,
    }
    templates.filters.update(filters)
    templates.tests["steady"] = is_steady
    return templates


class Dot:
    """A point's place on the chart, in percent from the left and from the top."""

    def __init__(self, point: Point, x: float) -> None:
        self.point, self.x = point, round(x, 2)
        self.y = None if point.rate is None else round(100 * (1 - point.rate), 2)
        self.bottom, self.top = (round(100 * (1 - rate), 2) for rate in point.interval or (0, 0))
        self.marks = {name: pair for name, pair in point.changes.items() if name in VERSIONS}
        self.letters = "".join(dict.fromkeys(_LETTERS[name] for name in self.marks))


class Chart:
    """The shapes of one eval's pass rate. A run without a verdict breaks the line and the band."""

    def __init__(self, points: list[Point]) -> None:
        step = 100 / len(points)
        self.step = round(step, 2)
        self.dots = [Dot(point, step * (index + 0.5)) for index, point in enumerate(points)]
        self.dated = self.dots[:: -math.ceil(len(points) / _MOST_DATES)][::-1]
        self.lines, self.bands = list[str](), list[str]()
        for is_judged, stretch in groupby(self.dots, lambda dot: dot.y is not None):
            if is_judged:
                dots = list(stretch)
                edge = [(d.x, d.top) for d in dots] + [(d.x, d.bottom) for d in reversed(dots)]
                self.lines.append(" ".join(f"{dot.x},{dot.y}" for dot in dots))
                self.bands.append(" ".join(f"{x},{y}" for x, y in edge))
