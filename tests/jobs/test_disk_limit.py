"""What `max_disk` counts, and what it and retention leave alone."""

import threading

import pytest

import dejarun
from dejarun.trace.storage import usage
from dejarun.trace.storage.folder import TraceFolder


@dejarun.agent(name="small")
def answer(fails=False):
    if fails:
        dejarun.fail("wrong")
    return dejarun.current_run().id


def settle():
    for thread in threading.enumerate():
        if thread.name == "dejarun-retention":
            thread.join(30)


def on_disk(folder):
    return sum(file.stat().st_blocks * 512 for file in folder.glob("*.jsonl"))


def test_small_traces_count_as_the_blocks_that_they_take(traces):
    dejarun.configure(max_disk=100_000)
    for _ in range(150):
        answer()
    settle()
    assert 50_000 < on_disk(traces) <= 100_000


def test_no_failure_makes_room_for_a_run_that_is_still_open(traces):
    failed = {answer(fails=True) for _ in range(3)}
    folder, limit = TraceFolder(traces), 2 * on_disk(traces)
    header = next(traces.glob("*.jsonl")).read_text().partition("\n")[0]
    for number in range(6):
        (traces / f"20990101T000000Z-small.open{number}.jsonl").write_text(header + "\n")
    assert usage.make_room(folder, limit, ()) == []
    assert {each.id for each in folder.list(status="failed")} == failed


@pytest.mark.parametrize("share", [0.5, 0.899])
def test_a_folder_is_seldom_measured_however_full_of_failures(traces, monkeypatch, share):
    for _ in range(200):
        answer(fails=True)
    dejarun.configure(max_disk=int(on_disk(traces) / share))
    measured, sizes = [], TraceFolder.sizes
    monkeypatch.setattr(TraceFolder, "sizes", lambda self: measured.append(1) or sizes(self))
    for _ in range(30):
        answer()
        settle()
    assert 1 <= len(measured) <= 4
    assert len(TraceFolder(traces).list(status="failed")) == 200
