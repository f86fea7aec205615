"""A `tool:` case, from the job's side."""

from typing import Any


def call_tool(*args: Any) -> None:
    raise NotImplementedError
