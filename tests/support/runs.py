"""Short ways to record, replay, and read what was written."""

import json
import subprocess
import sys
from contextlib import contextmanager
from textwrap import dedent

import pytest

import dejarun

CAPPED = "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))\n"


def lines(path, kind=None):
    events = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [event for event in events if kind in (None, event["type"])]


def only_trace(folder):
    (path,) = folder.glob("*.jsonl")
    return path


def recorded(path, work, *args, **kwargs):
    with dejarun.record(path):
        return work(*args, **kwargs)


def replayed(path, work, **options):
    with dejarun.replay(path, **options) as run:
        return work(*run.args, **run.kwargs)


@contextmanager
def diverges(path, code, **options):
    """Replays the block, which must diverge first with this code. Yields pytest's ExceptionInfo."""
    with pytest.raises(dejarun.Divergence) as caught, dejarun.replay(path, **options):
        yield caught
    assert caught.value.findings[0].code == code, str(caught.value)


def python(source, *arguments, **options):
    command = [sys.executable, "-c", dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
