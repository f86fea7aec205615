"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from dejarun.text import printable


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [
        "| " + " | ".join(cell.strip().replace("|", "¦") for cell in cells) + " |"
        for cells in [headings, ["---"] * len(headings), *rows]
    ]


def words(text: str) -> str:
    """Prose that holds the user's own names."""
    return re.sub(r"[\\`*_\[\]~#@$!]", r"\\\g<0>", _inert(" ".join(text.split()), "&amp;"))


def code(text: str) -> str:
    """Others' words. In a code span they cannot become a link, an image or a mention."""
    line = _inert(" ".join(text.split()), "&").replace("`", "'")
    return line and f"`{line}`"


def block(text: str, language: str = "") -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence + language, *_inert(text, "&").split("\n"), fence]


def _inert(text: str, ampersand: str) -> str:
    """Make text harmless, so that no tag survives however a renderer reads spans and fences."""
    return re.sub(r"<(?=[A-Za-z/!?])", "\u2039", printable(text).replace("&", ampersand))
