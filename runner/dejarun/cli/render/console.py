"""The output of every command. Text is never read as markup, and control characters are escaped."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import msgspec

from dejarun.common.text import printable

Part = str | tuple[str, str]  # text, or text and a style

_STYLES = {
    "bold": "1",
    "dim": "2",
    "red": "31",
    "green": "32",
    "yellow": "33",
    "magenta": "35",
    "cyan": "36",
}
_STATUS_STYLES = {"pass": "green", "fail": "red", "stale": "red", "error": "magenta"}


def say(*parts: Part) -> None:
    """Print a line to standard output. The parts are joined with nothing between them."""
    _write(sys.stdout, parts)


def note(*parts: Part) -> None:
    """Print a line to standard error, which leaves standard output fit for a pipe."""
    _write(sys.stderr, parts)


def warn(message: str) -> None:
    note(("warning: ", "yellow"), message)


def status(word: str, width: int = 0) -> Part:
    return word.ljust(width), _STATUS_STYLES.get(word, "yellow")


def print_json(value: object) -> None:
    say(json.dumps(msgspec.to_builtins(value), indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Print aligned columns.

    A row is one line and is never cut short, so that ids can be copied and grepped.
    """
    lines = [[(heading, "bold") for heading in headings]]
    for row in rows:
        lines.append([(_one_line(text), style) for text, style in map(_styled, row)])
    widths = [max(len(text) for text, _ in column) for column in zip(*lines, strict=True)]
    for line in lines:
        while line and not line[-1][0]:
            line.pop()
        padded = [(text.ljust(widths[n] + 2), style) for n, (text, style) in enumerate(line[:-1])]
        say(*padded, *line[-1:])


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, gone when the block ends. In a pipe, nothing."""
    if not (_is_terminal(sys.stdout) and _is_terminal(sys.stderr)):
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as display:
        task = display.add_task(printable(label), total=None)
        yield lambda done, total: display.update(task, completed=done, total=total)


def _styled(part: Part) -> tuple[str, str]:
    return (part, "") if isinstance(part, str) else part


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _write(stream: TextIO, parts: Iterable[Part]) -> None:
    coloured = _is_terminal(stream) and not os.environ.get("NO_COLOR")
    line = ""
    for text, style in map(_styled, parts):
        codes = ";".join(_STYLES[word] for word in style.split() if word in _STYLES)
        line += f"\x1b[{codes}m{printable(text)}\x1b[0m" if coloured and codes else printable(text)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except BrokenPipeError:
        # A reader such as `head` has had enough. The work and its exit status still count.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)
