"""`import`, `init` and the nights that follow, while the model is steady."""

import json

import pytest

from tests.importing.exports import (
    MESSAGES,
    TOOL,
    imported,
    lines,
    llm,
    otlp,
    request,
    span,
    spans,
)
from tests.support.cli import Project
from tests.support.http import Response
from tests.support.model import calls, chat_model, says

NOTICES = {"history_too_short", "seeds_left_out"}
RULE = ("--failed", "user-feedback < 1")


def steady(body):
    if "You judge one run" in json.dumps(body):
        return says('{"verdict": "pass"}')
    if "too long" in json.dumps(body):
        return Response({"error": {"message": "The context is too long."}}, 400)
    return calls(("refund", {"order": "A"}))


def run(n, attributes, error=None, refusal=None, comment=None):
    trace = f"{n:032x}"
    items = span(2, attributes, trace=trace, error=refusal), span(9, trace=trace, error=error)
    score = {"traceId": trace, "name": "user-feedback", "value": 0, "comment": comment}
    return lines(otlp(*items), *[score] * bool(comment))


def refused(n, comment=None):
    body = request(2) | {"messages": [{"role": "user", "content": f"{'a' * n} too long"}]}
    asked = {"openinference.span.kind": "LLM", "input.value": body}
    return run(n, asked, "it was refused", "400", comment)


def without_content(n):
    return run(n, {"gen_ai.operation.name": "chat"}, f"crash {'x' * n}")


def night(folder, content):
    imported(project := Project(folder), content, *RULE)
    with chat_model(steady) as model:
        assert project.run("init", "--provider", f"{model.url}/v1").status == 0
        (job,) = project.run("run", "support-model", "--json").json()["jobs"]
    assert {finding["code"] for finding in job["findings"]} <= NOTICES
    return [(case["status"], *(f["code"] for f in case["findings"])) for case in job["cases"]]


@pytest.mark.parametrize("others", [b"", lines(otlp(*spans()))])
def test_requests_that_were_refused_then_as_now_page_nobody(tmp_path, others):
    cases = night(tmp_path, refused(1) + refused(2, "it never answered") + others)
    assert cases.count(("inconclusive", "needs_expectation", "provider_error")) == 2


def test_failures_without_content_take_no_room_from_runs_that_can_be_sent(tmp_path):
    usable = run(99, llm(2)) + run(98, llm(2), "a rare crash")
    cases = night(tmp_path, usable + b"".join(map(without_content, range(1, 52))))
    assert {("pass",), ("pass", "needs_expectation")} <= set(cases)


def test_a_judge_that_passes_the_failed_runs_own_calls_is_known_to_prove_nothing(tmp_path):
    cases = night(tmp_path, run(1, llm(2), comment="wrong sum"))
    assert cases == [("inconclusive", "own_failure_passes")]


NAMES_IT = {"name": "help", "parameters": {"properties": {"refund": {"type": "boolean"}}}}
WITH_A_FILE = [{"role": "user", "content": [{"type": "document"}, {"text": "Refund this"}]}]


@pytest.mark.parametrize(("messages", "tool"), [(MESSAGES[:2], NAMES_IT), (WITH_A_FILE, TOOL)])
def test_a_failure_whose_tool_or_content_was_lost_is_only_watched(tmp_path, messages, tool):
    given = {"input.messages": messages, "output.messages": [MESSAGES[2]], "request.model": "m"}
    attributes = {f"gen_ai.{k}": v for k, v in (given | {"tool.definitions": [tool]}).items()}
    assert night(tmp_path, run(1, attributes, comment="wrong")) == [("pass", "trace_incomplete")]


def test_an_agent_whose_requests_cannot_be_sent_gets_no_eval(tmp_path):
    body = {"model": "m", "input": "Hi", "tools": [{"type": "mcp", "server_label": "crm"}]}
    attributes = {"openinference.span.kind": "LLM", "llm.provider": "openai", "input.value": body}
    imported(project := Project(tmp_path), run(1, attributes))
    assert "has no eval" in project.run("init", "--provider", "http://127.0.0.1:9").out


@pytest.mark.parametrize(
    ("host", "asks"), [("api.anthropic.com", False), ("api.openai.com/v1", True)]
)
def test_a_vendor_is_asked_only_for_its_own_models(tmp_path, host, asks):
    """`init` sends nothing."""
    attributes = {
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.input.messages": MESSAGES[:2],
    }
    imported(project := Project(tmp_path), run(1, attributes))
    assert ("PROVIDER_MODEL" in project.run("init", "--provider", f"https://{host}").out) == asks
