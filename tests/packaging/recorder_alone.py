"""Run by .ci/check-wheel where only dejarun-recorder and pytest are installed."""

from importlib.util import find_spec

import pytest

import dejarun

LOOKUPS = []


@dejarun.tool(effect="read")
def owner_of(order):
    LOOKUPS.append(order)
    return "mia@shop.test"


@dejarun.agent
def answer(order):
    yield from ["Write to ", owner_of(order)]


def test_a_production_run_is_recorded_redacted_marked_and_replayed(tmp_path):
    assert find_spec("pydantic") is None
    dejarun.configure(traces=tmp_path)
    list(answer("A-1"))
    (trace,) = tmp_path.glob("*.jsonl")
    dejarun.mark(trace.name.split(".")[1], "wrong owner")
    assert "wrong owner" in trace.read_text()
    assert "mia@" not in trace.read_text()
    LOOKUPS.clear()
    with dejarun.replay(trace):
        assert list(answer("A-1"))[1].endswith("@redacted.example")
    assert LOOKUPS == []


@pytest.mark.dejarun
def test_the_plugin_records_and_then_replays(request):
    LOOKUPS.clear()
    list(answer("A-2"))
    assert bool(LOOKUPS) == request.config.getoption("--dejarun-record")
