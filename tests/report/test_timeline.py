import json

import pytest

from dejarun.trace.events import Begin, Call, Mark, Raised
from dejarun.trace.reader import parse_trace
from dejarun.trace.timeline import align, timeline
from tests.report.history import conversation, trace_text, turn
from tests.support import model


def read(text):
    return parse_trace(text, "a test")


def test_turns_and_calls_read_as_a_story():
    steps = timeline(read(conversation("a", question="Where?", extra=[Mark("slow", 2)])))
    assert [(s.n, s.kind, s.depth, s.sent, s.got) for s in steps] == [
        (None, "input", 0, 'question="Where?"', ""),
        (1, "model", 0, "Where?", 'asks for search(customer="C-7")'),
        (2, "tool", 0, 'customer="C-7"', '[{"id": "A-1", "eta": "Friday"}]'),
        (3, "http", 1, "?customer=C-7", 'HTTP 200 [{"id": "A-1", "eta": "Friday"}]'),
        (4, "model", 0, "", "Order A-1 arrives on Friday."),
        (None, "outcome", 0, "", "Order A-1 arrives on Friday."),
    ]
    assert [step.n for step in steps if step.marks] == [2]


@pytest.mark.parametrize(
    ("end", "title", "got", "failed"),
    [
        ({"result": ["a", "b"], "stream": "whole"}, "returned", "ab", False),
        ({"result": {"$tuple": [1]}}, "returned", "[1]", False),
        ({"result": {"$set": [1]}}, "returned", "[1]", False),
        ({"status": "cancelled"}, "cancelled", "", False),
        ({"status": "failed", "failure": "wrong"}, "failed", "wrong", True),
        ({"status": "failed", "error": Raised("KeyError", "", "x")}, "raised", "KeyError: x", True),
    ],
)
def test_each_ending(end, title, got, failed):
    trace = read(trace_text("a", [], **end))
    assert align(trace, trace)[-1].state == "same"
    last = timeline(trace)[-1]
    assert (last.title, last.got, last.failed) == (title, got, failed)


def test_a_killed_run_shows_what_was_under_way():
    lines = trace_text("a", [Begin(1, "tool", "refund", "write", {"id": 1})]).splitlines(True)
    _, call, last = timeline(read("".join(lines[:-1])))
    assert (call.title, call.got, last.title) == ("refund", "never finished", "did not end")


def test_a_provider_error_and_a_blocked_write_are_failed_steps():
    refused = turn(1, 1, "Hi", model.says(""), attempt=2)
    refused.result |= {"status": 429, "body": json.dumps({"error": {"message": "slow down"}})}
    blocked = Call(2, "tool", "refund", "write", {}, source="blocked")
    _, first, second, _ = timeline(read(trace_text("a", [refused, blocked])))
    assert first.failed and "429" in first.got and "slow down" in first.got
    assert "attempt 2" in first.notes
    assert (second.failed, second.got) == (True, "not run")


@pytest.mark.parametrize("body", [None, "", "<html>", "[1]", {"$base64": "/w=="}])
@pytest.mark.parametrize("effect", ["model", "read"])
def test_a_body_of_any_form_is_shown(body, effect):
    request = {"method": "POST", "url": "/x", "body": body}
    call = Call(1, "http", "POST /x", effect, request, {"status": 502, "headers": {}, "body": body})
    assert timeline(read(trace_text("a", [call])))[1].got.startswith("HTTP 502")


def test_ids_and_timings_are_no_difference():
    pairs = align(read(conversation("a")), read(conversation("b")))
    assert {pair.state for pair in pairs} == {"same"}


def test_alignment_keeps_every_step_and_names_the_fields():
    left, right = read(conversation("a")), read(conversation("b", wrong=True))
    pairs = align(left, right)
    states = ["same", "changed", "removed", "removed", "added", "changed", "changed"]
    assert [pair.state for pair in pairs] == states
    assert [pair.left for pair in pairs if pair.left] == timeline(left)
    assert [pair.right for pair in pairs if pair.right] == timeline(right)
    assert pairs[1].changes[0].describe() == 'result.calls[0].tool: recorded "search", now "refund"'


def test_an_extra_call_does_not_shift_its_namesakes():
    def gets(*keys):
        calls = [Call(n, "tool", "get", "read", {"key": key}) for n, key in enumerate(keys, 1)]
        return read(trace_text("a", calls))

    states = [pair.state for pair in align(gets("b", "c"), gets("a", "b", "c"))]
    assert states == ["same", "added", "same", "same", "same"]
