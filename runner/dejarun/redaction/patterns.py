"""Compiles patterns with RE2, which takes linear time however many alternatives they have."""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import re2


def _options(*, utf8: bool = False, longest: bool = False) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 32 * 2**20  # with less, random text makes the DFA start over again and again
    options.longest_match = longest
    if not utf8:
        options.encoding = re2.Options.Encoding.LATIN1
    return options


@lru_cache(maxsize=256)
def compiled(pattern: str, *, utf8: bool = False, longest: bool = False) -> Any:
    return re2.compile(pattern.encode(), _options(utf8=utf8, longest=longest))


@lru_cache(maxsize=32)
def which_match(*patterns: str) -> Callable[[bytes], Collection[int]]:
    """Build a function that finds, in one pass, the indexes of the patterns that match a text."""
    together = re2.Set.SearchSet(_options())
    for pattern in (*patterns, "^"):
        together.Add(pattern.encode())
    together.Compile()

    def match(data: bytes) -> Collection[int]:
        # The last pattern always matches, so no answer at all means that RE2 gave up.
        found: list[int] = together.Match(data) or [*range(len(patterns) + 1)]
        found.remove(len(patterns))
        return found

    return match
