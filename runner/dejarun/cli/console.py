"""The output of every command. Text is never read as markup, and control characters are escaped."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

import msgspec

from dejarun.common.document import ALL, Block, Part, as_text, spans
from dejarun.common.text import printable

_STYLES = {
    word: code
    for code, words in {
        "1": "bold",
        "2": "dim cancelled",
        "31": "red fail failed stale firing worse bad",
        "32": "green pass ok resolved better no_worse good",
        "33": "yellow inconclusive incomplete acked notice undecided skipped",
        "35": "error",
        "36": "cyan",
    }.items()
    for word in words.split()
}


def say(*parts: Part) -> None:
    """Print a line to standard output. The parts are joined with nothing between them."""
    _write(sys.stdout, parts)


def note(*parts: Part) -> None:
    """Print a line to standard error, which leaves standard output fit for a pipe."""
    _write(sys.stderr, parts)


def warn(*messages: object) -> None:
    for message in messages:
        note(("warning: ", "yellow"), str(message))


def status(word: str, width: int = 0) -> Part:
    """A status, in its colour."""
    return word.ljust(width), word


def print_json(value: object) -> None:
    say(json.dumps(msgspec.to_builtins(value), indent=2))


def show(*blocks: Block, full: bool = False, hint: str = "", margin: str = "") -> None:
    """Print blocks. Unless `full`, long lists are cut short, and `hint` says how to see them."""
    for line in as_text(blocks, ALL if full else 0, hint and f" {hint} shows them all.", margin):
        say(*line)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar during the block, if the output is a terminal."""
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


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _write(stream: TextIO, parts: Iterable[Part]) -> None:
    coloured = _is_terminal(stream) and not os.environ.get("NO_COLOR")
    line = ""
    for text, style, _ in spans([*parts]):
        codes = coloured and ";".join(_STYLES[word] for word in style.split() if word in _STYLES)
        line += f"\x1b[{codes}m{printable(text)}\x1b[0m" if codes else printable(text)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except BrokenPipeError:
        # A reader such as `head` has had enough. The work and its exit status still count.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)
