"""Helpers for names and paths that look alike: misspellings, and the Unicode forms of "é"."""

import os
from collections.abc import Container, Iterable
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import TypeVar

from dejarun.common.text import composed, forms

T = TypeVar("T")

_MOST_CHOICES = 25


def did_you_mean(word: str, words: Iterable[str]) -> str:
    """A remedy that names the nearest of the words, or else lists them."""
    known = sorted(set(words))
    if close := get_close_matches(word.lower().replace("-", "_"), known, n=1):
        return f'Did you mean "{close[0]}"?'
    rest = len(known) - _MOST_CHOICES
    listed = ", ".join(known[:_MOST_CHOICES]) + (f" or {rest:,} more" if rest > 0 else "")
    return f"Use one of: {listed}."


def unused(name: str, taken: Container[str], form: str = "{} ({})") -> str:
    """The name, or if it is taken, the name with the first free number from 2 on."""
    candidates = (form.format(name, number) if number > 1 else name for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def first_existing(*paths: Path) -> Path:
    """The first path that exists, or else the first of all."""
    return next(filter(os.path.lexists, paths), paths[0]) if len(paths) > 1 else paths[0]


def on_disk(folder: Path, written: str) -> Path:
    """Find a path as the file system spells it, allowing backslashes and any Unicode form."""
    if os.path.lexists(folder / written):
        return folder / written
    for part in Path(written.replace("\\", "/")).parts:
        folder = first_existing(*(folder / form for form in dict.fromkeys([part, *forms(part)])))
    return folder


class ByName(dict[str, T]):
    """A mapping that finds a name whether its accents are composed or decomposed."""

    def __missing__(self, name: str) -> T:
        if composed(name) == name:
            raise KeyError(name)
        return self[composed(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(composed(str(name)))

    def get(self, name: str) -> T | None:  # type: ignore[override]
        return super().get(composed(name))
