"""A result laid out as headings, tables and findings, and written as text or Markdown.

The report's `bits.html` writes the same blocks as HTML. Only the writers add markup, so the text
in a block is always shown as text.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from dejarun.common.remedies import REMEDIES
from dejarun.common.results import IMPACTS, Finding, Impact
from dejarun.common.text import plural, printable, shorten

ALL = sys.maxsize  # a limit that cuts nothing

_WIDTH = 400
_DIFF_STYLES = {"+": "green", "-": "red"}
# A word that GitHub turns into a link or a mention, escaped or not.
_LINKED = re.compile(r"@|://|www\.|#\d", re.IGNORECASE)


class Span(NamedTuple):
    """A piece of a line.

    Its style is a list of words: bold, dim, a colour, a status, tag, code or quote. Give `quote`
    to a third party's words, which Markdown would otherwise turn into links and mentions.
    """

    text: str
    style: str = ""
    link: str = ""  # a path on the live pages


Part = str | tuple[str, str] | Span
Line = Part | list[Part]  # an empty one leaves a blank line in a terminal
_BLANK = [Span("")]


@dataclass
class Section:
    """A heading, and the blocks under it."""

    title: Line
    below: Sequence["Block"]
    id: str = ""


@dataclass
class Item:
    """One entry of a list, such as a job or a case."""

    title: Line
    below: Sequence["Block"] = ()
    tag: Part = ""  # its state, which comes first
    aside: str = ""


@dataclass
class Table:
    """Rows under their headings."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Line]]
    limit: int = ALL
    classes: Sequence[str] = ()  # for each column in HTML


@dataclass
class Verbatim:
    """Lines that are shown as they are, such as a diff."""

    text: str
    limit: int = 20


@dataclass
class Folded:
    """A long list, of which only the first few are shown at once."""

    blocks: Sequence["Block"]
    limit: int
    noun: str


@dataclass
class Names:
    """A list of names on one line."""

    names: Sequence[Part]
    limit: int = 6


@dataclass
class Effect:
    """The impact of a third party's change on the agent. With no detail, nothing is shown."""

    impact: Impact | None
    impact_detail: str | None


Block = Line | Section | Item | Table | Verbatim | Folded | Names | Effect | Finding


def findings(found: Sequence[Finding], *, detail: bool = True, remedy: bool = True) -> Folded:
    """Lay out findings, breaking ones first. A shared remedy is shown once, after the last."""
    limit = 5
    ordered = sorted(map(with_remedy, found), key=lambda one: one.severity != "breaking")
    shown = []
    for count, one in enumerate(ordered, 1):
        is_last = count in (limit, len(ordered)) or ordered[count].remedy != one.remedy
        advice = one.remedy if remedy and is_last else None
        shown.append(replace(one, detail=one.detail if detail else None, remedy=advice))
    return Folded(shown, limit, "finding")


def with_remedy(finding: Finding) -> Finding:
    """The finding, with its code's usual remedy if it has none of its own."""
    return finding if finding.remedy else replace(finding, remedy=REMEDIES.get(finding.code))


def some(names: Sequence[str], limit: int = 3, more: str = "more") -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - limit:,} {more}" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def spans(line: Line) -> list[Span]:
    parts = line if isinstance(line, list) else [line]
    return [part if isinstance(part, Span) else _span(part) for part in parts]


def _span(part: Part) -> Span:
    return Span(part) if isinstance(part, str) else Span(*part)


def flat(text: str) -> str:
    """Escape line breaks, so that a name or a value cannot pass for further lines."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _cut(
    blocks: Iterable[Block], at_least: int, hint: str = ""
) -> Iterator[Section | Item | Table | Verbatim | list[Span]]:
    """Cut blocks to their limits, and reduce them to the five kinds that a writer knows."""
    for block in blocks:
        limit = max(getattr(block, "limit", 0), at_least)
        match block:
            case Folded(many, _, noun):
                yield from _cut(many[:limit], at_least, hint)
                if rest := many[limit:]:
                    yield [Span(f"and {plural(len(rest), f'more {noun}')}.{hint}")]
            case Table(headings, rows):
                yield Table(headings, rows[:limit])
                if rest_rows := rows[limit:]:
                    yield [Span(f"and {len(rest_rows):,} more.{hint}")]
            case Verbatim(text) if lines := text.splitlines():
                kept = lines if limit == ALL else [shorten(line, _WIDTH) for line in lines[:limit]]
                if more := lines[limit:]:
                    kept.append(f"... {plural(len(more), 'more line')}")
                yield Verbatim("\n".join(kept))
            case Names(names) if names:
                yield [Span(flat(some([name.text for name in spans([*names])], limit)), "quote")]
            case Effect(impact, str(detail)) if impact and detail:
                first, _, others = detail.partition("\n")
                said: Line = [(f"{IMPACTS[impact]}:", "bold"), " ", (first, "quote")]
                yield Item(said, [Verbatim(others)])
            case Finding():
                first, _, others = block.message.partition("\n")
                said = [(block.code, "code red" if block.severity == "breaking" else "code dim")]
                below = [Verbatim(others, ALL), Verbatim(block.detail or "")]
                below.append(Verbatim(block.remedy or "", ALL))
                yield Item([*said, ": ", (first, "quote")], below)
            case Section() | Item():
                yield block
            case str() | tuple() | list():
                yield spans(block)


def as_text(
    blocks: Iterable[Block], at_least: int = 0, hint: str = "", margin: str = ""
) -> Iterator[list[Span]]:
    """Write blocks as indented lines, which a terminal may colour.

    `at_least` raises every limit, and `hint` follows each count of what was left out.
    """
    for number, block in enumerate(_cut(blocks, at_least, hint)):
        match block:
            case Section(title, below):
                yield from [[]] if number or margin else []
                yield from as_text([Item(title, below)], at_least, hint, margin)
            case Item(title, below, tag, aside):
                line = [*(spans([tag, "  "]) if tag else []), *spans(title)]
                line += [Span(f"  ({aside})", "dim")] if aside else []
                yield [Span(margin), *(Span(flat(each.text), each.style) for each in line)]
                yield from as_text(below, at_least, hint, margin + "  ")
            case Table():
                yield from ([Span(margin), *row] for row in _aligned(block))
            case Verbatim(text):
                for each in text.split("\n"):
                    yield [Span(margin), Span(each, _DIFF_STYLES.get(each[:1], ""))]
            case _:
                indented = (Span(x.text.replace("\n", f"\n{margin}  "), x.style) for x in block)
                yield [Span(margin), *indented] if block != _BLANK else []


def _aligned(table: Table) -> Iterator[list[Span]]:
    """Align a table's columns. Rows are never cut, so that ids can be copied and grepped."""

    def cell(line: Line) -> tuple[str, str]:
        if isinstance(line, str):  # the fast path: a table may have a million cells
            return flat(line), ""
        parts = spans(line)
        return flat("".join(part.text for part in parts)), parts[0].style

    rows = [[(heading, "bold") for heading in table.headings]]
    rows += ([*map(cell, row)] for row in table.rows)
    widths = [max(len(text) for text, _ in column) + 2 for column in zip(*rows, strict=True)]
    for row in rows:
        while row and not row[-1][0]:
            row.pop()
        padded = [Span(text.ljust(widths[n]), style) for n, (text, style) in enumerate(row[:-1])]
        yield padded + spans([*row[-1:]])


def as_markdown(blocks: Iterable[Block], at_least: int = 0, level: int = 2) -> str:
    """Write blocks as Markdown. `at_least` raises every limit."""
    return "\n".join(_markdown(blocks, at_least, level, "")).strip()


def _markdown(blocks: Iterable[Block], at_least: int, level: int, margin: str) -> Iterator[str]:
    in_list = False
    for block in (each for each in _cut(blocks, at_least) if each != _BLANK):
        if not margin and not (in_list and isinstance(block, Item)):
            yield ""
        in_list = isinstance(block, Item)
        match block:
            case Section(title, below):
                plain = "".join(each.text for each in spans(title))
                yield f"{'#' * level} {_inline(plain)}"
                yield from _markdown(below, at_least, level + 1, margin)
            case Item(title, below, tag, aside):
                state = (spans(tag)[0].text, "bold")
                yield f"{margin}- {_inline([state, ' ', *spans(title), aside and f', {aside}'])}"
                yield from _markdown(below, at_least, level, margin + "  ")
            case Table(headings, rows):
                for row in [headings, ["---"] * len(headings), *rows]:
                    yield f"| {' | '.join(_inline(cell).replace('|', '¦') for cell in row)} |"
            case Verbatim(text):
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
                language = "diff" if re.search("^[-+]", text, re.MULTILINE) else ""
                lines = [fence + language, *_inert(text).split("\n"), fence]
                yield from (margin + line for line in lines)
            case _:
                yield f"{margin and margin + '- '}{_inline([*block])}"


def _inline(line: Line) -> str:
    written = ""
    for text, style, _ in spans(line):
        text, styles = _inert(re.sub(r"\s+", " ", text)), style.split()
        if text.strip() and ("code" in styles or "quote" in styles):
            piece = _code(text)
        else:
            words = text.split(" ")
            piece = " ".join(_code(x) if _LINKED.search(x) else _escaped(x) for x in words)
            piece = f"**{piece.strip()}**" if piece.strip() and "bold" in styles else piece
        # Two code spans that touch would not be read as code.
        written += f" {piece}" if written.endswith("`") and piece.startswith("`") else piece
    return written.strip()


def _code(text: str) -> str:
    return "`" + text.strip().replace("`", "'") + "`"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]~#$!>]", r"\\\g<0>", text.replace("&", "&amp;"))


def _inert(text: str) -> str:
    """Break up tags, so that none survives however a renderer reads spans and fences."""
    return re.sub(r"<(?=[A-Za-z/!?])", "\u2039", printable(text))
