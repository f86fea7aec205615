"""What providers answer in place of the model, from their SDKs' types where we have those."""

import json
from typing import get_args

import botocore.session
import pytest
from anthropic.types.shared import ErrorType
from openai.types.responses import ResponseError

from dejarun import providers
from dejarun.net import event_streams
from tests.support.http import Response
from tests.support.model import completion, events, says

SAID = "In its own words."
BEDROCK = botocore.session.get_session().get_service_model("bedrock-runtime")
ANTHROPIC_STATUS = {
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "conflict_error": 409,
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
GOOGLE_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


def whole(body, status=200, **headers):
    return Response(body, status, {"retry-after": "0", **headers})


def stream(*values):
    text = "".join(v if isinstance(v, str) else f"data: {json.dumps(v)}\n\n" for v in values)
    return Response(text, headers={"content-type": "text/event-stream"})


def frames(*text):
    body = b"".join(event_streams.to_frames("".join(text)))
    return Response(body, headers={"content-type": event_streams.MEDIA_TYPE})


def stopped(reason):
    body = completion(says("yes"))
    body["choices"][0]["finish_reason"] = reason
    return whole(body)


def gemini(reason):
    return whole({"candidates": [{"finishReason": reason, "finishMessage": SAID}]})


def anthropic(reason):
    details = {"stop_reason": reason, "stop_details": {"explanation": SAID}}
    return whole({"type": "message", "content": [{"type": "text", "text": "yes"}], **details})


def bedrock(reason):
    return whole({"output": {"message": {"content": [{"text": "yes"}]}}, "stopReason": reason})


def refusals():
    """By name. Those that hold SAID must be quoted."""
    *chunks, _, _ = events(says("yes"))
    for kind in get_args(ErrorType):
        error = {"type": "error", "error": {"type": kind, "message": SAID}}
        yield f"anthropic {kind}", whole(error, ANTHROPIC_STATUS.get(kind, 400))
        yield f"anthropic stream {kind}", stream({"type": "message_start"}, error)
    for code in get_args(ResponseError.model_fields["code"].annotation):
        failed = {"id": "r", "status": "failed", "error": {"code": code, "message": SAID}}
        yield f"responses {code}", stream({"type": "response.failed", "response": failed})
    for status in (400, 401, 403, 404, 409, 413, 422, 429, 500, 501):
        yield f"openai {status}", whole({"error": {"message": SAID}}, status)
    for shape in BEDROCK.operation_model("Converse").error_shapes:
        status = shape.metadata["error"]["httpStatusCode"]
        yield f"bedrock {shape.name}", whole({"message": SAID}, status)
    start = 'event: messageStart\ndata: {"role":"assistant"}\n\n'
    for name in BEDROCK.shape_for("ConverseStreamOutput").members:
        headers = json.dumps({":message-type": "exception", ":exception-type": name})
        error = f"event: error\n:headers {headers}\ndata: {json.dumps({'message': SAID})}\n\n"
        yield from [(f"bedrock stream {name}", frames(start, error))] * name.endswith("Exception")
    for name, code in GOOGLE_STATUS.items():
        error = {"error": {"code": code, "status": name, "message": SAID}}
        yield f"gemini {name}", whole(error, code)
    for reason in ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "OTHER"):
        yield f"gemini {reason}", gemini(reason)
    blocked = {"blockReason": "SAFETY", "blockReasonMessage": SAID}
    yield "gemini blocked prompt", whole({"promptFeedback": blocked, "usageMetadata": {}})
    yield "anthropic refusal", anthropic("refusal")
    yield "anthropic server_timeout", anthropic("server_timeout")
    yield "bedrock content_filtered", bedrock("content_filtered")
    yield "openai content_filter", stopped("content_filter")
    yield "openai stream error", stream(*chunks, {"error": {"message": SAID}})
    yield "openai stream cut", stream(*chunks)
    yield "bedrock stream cut", frames(start)
    yield "cohere", whole({"message": SAID}, 498)
    yield "cohere stream", stream({"type": "message-end", "delta": {"finish_reason": "ERROR"}})
    yield "ollama", whole({"error": SAID}, 400)
    yield "gateway", whole({"code": 500, "msg": SAID})
    yield "gateway text", whole(SAID)
    yield "mistral", whole({"object": "error", "message": {"detail": SAID}, "type": "bad"}, 422)
    yield "vllm abort", stopped("abort")
    yield "groq stream", stream(*chunks, {"x_groq": {"error": SAID}}, "data: [DONE]\n\n")
    begun = {"candidates": [{"content": {"parts": [{"text": "yes"}]}}]}
    yield "gemini stream cut", stream(begun)
    yield "gemini stream error", stream(begun, json.dumps({"error": {"message": SAID}}, indent=2))
    yield "ollama stream cut", whole('{"message":{"content":"yes"},"done":false}\n')
    yield "proxy", whole(f"<h1>{SAID}</h1>", 407)


OWN_OUTPUT = {
    "groq": whole({"error": {"code": "tool_use_failed", "message": SAID}}, 400),
    "ollama": whole({"error": f"error parsing tool call: {SAID}"}, 500),
    "bedrock": whole({"message": "Model produced invalid sequence as part of ToolUse."}, 424),
    "bedrock stop": bedrock("malformed_tool_use"),
    "gemini": gemini("MALFORMED_FUNCTION_CALL"),
    "anthropic": anthropic("schema_enforcement_failed"),
}


def evaluate(shop, trace, answers, **keys):
    """The result of a run with one case for each answer, which are given out in turn."""
    waiting, given = iter(answers.items()), []

    def reply(body):
        # A retry comes before the trial has ended, and gets the same answer.
        if len(given) == len(finished):
            given.append(next(waiting))
        return given[-1][1]

    finished = []
    shop.suite({"trace": trace, "expect": [{"never_says": "no"}]}, repeat=len(answers), **keys)
    shop.script(reply)
    with shop.runner() as runner:
        result = runner.run("live", progress=lambda *counts: finished.append(counts))
        trials = runner.store.trials(runner.store.history("live", limit=1)[0].id)
    return result, {name: trial for (name, _), trial in zip(given, trials, strict=True)}


@pytest.mark.usefixtures("kept_workers")
@pytest.mark.parametrize("agent", ["shop:answer", "shop:polite"])
def test_no_refusal_or_outage_moves_a_pass_rate(shop, agent):
    trace, waiting = shop.record(), dict(refusals())
    while waiting:  # a bad key or a spent quota stops the run
        result, trials = evaluate(shop, trace, waiting, agent=agent)
        assert {name: each.status for name, each in trials.items()} == dict.fromkeys(
            trials, "error"
        )
        assert result.summary.pass_rate is None
        for name, trial in trials.items():
            is_quotable = SAID in str(waiting.pop(name).body)
            assert (SAID in trial.findings[-1].message) == is_quotable, name


def test_an_error_that_is_known_to_come_from_the_models_output_is_a_failure(shop):
    _, trials = evaluate(shop, shop.record(), OWN_OUTPUT, agent="shop:polite")
    found = {name: (each.status, each.findings[0].code) for name, each in trials.items()}
    assert found == dict.fromkeys(OWN_OUTPUT, ("fail", "malformed_answer"))


@pytest.mark.parametrize("reason", ["stop", "length", "tool_calls"])
def test_an_ordinary_end_is_no_problem(reason):
    assert providers.problem_in(200, json.dumps(stopped(reason).body), read_to_end=True) is None
