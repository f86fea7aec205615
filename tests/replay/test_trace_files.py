import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support import REPO, sample_agent
from tests.support.runs import replayed

SAMPLE = (REPO / "tests/fixtures/trace-1.jsonl").read_text()
LINES = SAMPLE.splitlines(keepends=True)

SAVED = {
    "as recorded": SAMPLE.encode(),
    "byte-order mark": SAMPLE.encode("utf-8-sig"),
    "UTF-16": SAMPLE.encode("utf-16"),
    "UTF-16 without a mark": SAMPLE.encode("utf-16-be"),
    "CRLF": SAMPLE.replace("\n", "\r\n").encode(),
    "UTF-16 with CRLF": SAMPLE.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": ("\n" + SAMPLE.replace("\n", "\n  \n")).encode(),
    "no last line end": SAMPLE.rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_of_format_1_replays_and_is_marked_however_it_was_saved(traces, form):
    traces.mkdir()
    path = traces / "réponse 1.jsonl"
    path.write_bytes(SAVED[form])
    dejarun.mark(read_trace(path).header.id, "again")
    trace = read_trace(path)
    assert (trace.tags, len(trace.calls)) == ({"ticket": "7"}, 8)
    assert [(mark.reason, mark.call) for mark in trace.marks] == [
        ("refunded too much", 8),
        ("again", None),
    ]
    answer = replayed(path, sample_agent.answer, dry_run=True)
    assert answer == "remboursé to user1@redacted.example: 9.90 of January"


def without(part):
    return "".join(line for line in LINES if part not in line)


REFUSED = {
    "empty": ("", r"run.jsonl:1: the trace is empty"),
    "not a trace": ('{"role": "user"}\n', r":1: this is not a trace"),
    "newer": (SAMPLE.replace('"format":1', '"format":2'), r"format 2.*Upgrade dejarun"),
    "large file storage": ("version https://git-lfs.example/v1\n", r"git lfs pull"),
    "merge conflict": ("".join([*LINES[:3], "<<<<<<< HEAD\n", *LINES[3:]]), r":4: .*Restore"),
    "two runs": (SAMPLE * 2, rf":{len(LINES) + 1}: .*one run"),
    "a lost message": (without('"message","id":0'), r"message 0 is missing"),
    "a lost call": (without('"name":"history"'), r"incomplete \(it holds 7 calls of 8"),
    "no end": (without('"type":"end"'), r"incomplete .*no end line"),
    "torn": ("".join(LINES[:5])[:-9], r"incomplete \(line 5 is cut off"),
    "a comma after the last line": (SAMPLE.rstrip() + ",", rf":{len(LINES)}: .*Restore"),
    "too deep": (LINES[0] + '{"type":"message","id":0,"value":' + "[" * 10**5, r":2: .*too deeply"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_trace_is_refused_with_its_place_and_left_as_it_is(path, fault):
    text, message = REFUSED[fault]
    path.write_text(text)
    with pytest.raises(dejarun.TraceError, match=message):
        replayed(path, sample_agent.answer, dry_run=True)
    assert path.read_text() == text


def test_a_missing_trace_is_named(path):
    with pytest.raises(dejarun.TraceError, match=r"run\.jsonl: there is no such trace"):
        replayed(path, int)


def test_a_trace_in_another_code_page_is_refused_at_its_line(path):
    path.write_bytes(SAMPLE.encode("cp1252"))
    number = next(number for number, line in enumerate(LINES, 1) if "é" in line)
    with pytest.raises(dejarun.TraceError, match=rf":{number}: .*UTF-8"):
        replayed(path, sample_agent.answer, dry_run=True)
