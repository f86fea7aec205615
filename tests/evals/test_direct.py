"""Evals with no agent: a trace's own request goes to the provider again."""

import json
import os
from pathlib import Path

import pytest

from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.model import calls, completion, says

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))
REFUND = calls(("refund", {"order_id": "A-1"}))


@pytest.fixture
def direct(shop):
    """Writes a direct suite and runs it. The agent's file is gone, so nothing can import it."""
    (shop.root / "shop.py").unlink()

    def run(*cases, provider=None, **keys):
        provider = {"url": f"{shop.model.url}/v1"} | (provider or {})
        suite = {"kind": "eval", "provider": provider, "repeat": 1, "cases": list(cases)}
        shop.write("suites/live.yaml", suite | keys)
        shop.model.requests.clear()
        return shop.evaluate()

    return run


def codes(result):
    return [finding.code for finding in result.findings]


def recorded_request(location, turn):
    return [call.args["body"] for call in read_trace(location).calls if call.kind == "http"][
        turn - 1
    ]


@pytest.mark.parametrize(
    ("script", "marked", "turn"),
    [
        ([SEARCH, REFUND], 2, 1),  # the marked call
        ([SEARCH, REFUND], None, 2),  # the first write
        ([SEARCH, SEARCH], None, 1),  # the first to ask for a tool
        ([], None, 1),  # the last
    ],
)
def test_the_deciding_turn_is_sent_as_it_was(shop, direct, script, marked, turn):
    location = shop.record(*script)
    if marked:
        shop.mark(location, call=marked)
    direct(provider={"api_key": "the-suites-own-key"})
    (sent,) = shop.model.requests
    assert sent.json == recorded_request(location, turn)
    assert sent.headers["authorization"] == "Bearer the-suites-own-key"
    assert shop.log.read_text() == ""


def test_a_marked_call_fails_until_the_model_stops_making_it(shop, direct):
    shop.mark(shop.record(SEARCH, REFUND), call=4)
    failed = direct()
    assert (failed.status, codes(failed.cases[0])[0]) == ("fail", "call_forbidden")
    assert "refund" in shop.run("traces", "show", shop.trials[0].trace).out
    assert "not your code" in shop.run("run", "live").out

    shop.script(SEARCH, says("Your order is paid."))
    assert direct().status == "pass"


@pytest.mark.parametrize("ending", ["RAISE eta", "FAIL wrong", "Done."])
def test_a_failure_that_only_code_or_a_judge_could_show_is_watched(shop, direct, ending):
    location = shop.record(SEARCH, says(ending))
    if ending == "Done.":
        shop.mark(location, "unhelpful")
    for _ in range(3):
        result = direct()
    (case,) = result.cases
    assert (case.reference, codes(case)) == (True, ["needs_expectation"])
    assert case.actions == {"call search_orders": 1}
    assert result.summary.pass_rate is None
    assert "no_verdict" not in codes(result)
    assert shop.run("alerts", "list", "--json").json()["alerts"] == []


@pytest.mark.parametrize(("turns", "status"), [(None, "inconclusive"), (2, "pass")])
def test_a_failure_in_a_later_turn_is_not_passed_on_an_earlier_one(shop, direct, turns, status):
    shop.mark(shop.record(SEARCH, says("Go away.")), "it was rude")
    shop.script(SEARCH, says("It is on its way."))

    def judge(request):
        verdict = "fail" if b"Go away" in request.body else "pass"
        return completion(says(json.dumps({"verdict": verdict})))

    with serve(judge) as server:
        result = direct(judge={"url": server.url, "model": "j"}, turns=turns, repeat=3)
    (case,) = result.cases
    assert (case.status, "own_failure_passes" in codes(case)) == (status, status != "pass")
    assert (result.summary.trials.passed, len(server.requests)) == (3 * (status == "pass"), 4)
    assert shop.run("alerts", "list", "--json").json()["alerts"] == []


def test_a_model_that_stops_calling_tools_alerts_with_no_label(shop, direct):
    shop.record(SEARCH)
    for _ in range(3):
        direct(repeat=10)
    shop.script(says("Goodbye."))
    for _ in range(2):
        result = direct(repeat=10)
    assert "behaviour_changed" in codes(result)
    assert len(shop.run("alerts", "list", "--json").json()["alerts"]) == 1


def test_later_turns_are_answered_from_the_trace_and_from_stubs(shop, direct):
    location = shop.record(SEARCH, REFUND, SEARCH)
    case = {"trace": location, "from_turn": 1, "turns": 4, "expect": [{"says": "Done"}]}
    assert direct(case).status == "pass"
    assert shop.model.requests[-1].json == recorded_request(location, 4)

    shop.script(calls(("search_orders", {"customer_id": "C-8"})))
    (unanswered,) = direct(case).cases
    assert (unanswered.status, "left_recording" in codes(unanswered)) == ("inconclusive", True)
    assert direct(case | {"stubs": [{"tool": "search_orders", "result": []}]}).status == "pass"
    assert shop.model.requests[-1].json["messages"][-1]["content"] == "[]"


def test_a_read_is_not_given_the_answer_from_after_a_write_that_was_not_made(shop, direct):
    location = shop.record(SEARCH, REFUND, SEARCH)
    shop.script(SEARCH, SEARCH)
    direct({"trace": location, "from_turn": 1, "turns": 3, "expect": [{"says": "Done"}]})
    told = [m["content"] for m in shop.model.requests[-1].json["messages"] if m["role"] == "tool"]
    assert [json.loads(text)["state"] for text in told] == ["paid", "paid"]


def test_another_vendor_gets_the_request_in_its_own_format(shop, direct):
    location = shop.record(SEARCH, REFUND)
    use = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {"order_id": "A-1"}}
    with serve(lambda request: {"type": "message", "content": [use]}) as vendor:
        provider = {"url": vendor.url, "api": "anthropic", "api_key": "key-1234", "model": "other"}
        result = direct({"trace": location, "expect": [{"calls": "refund"}]}, provider=provider)
    (sent,) = vendor.requests
    assert (result.status, sent.path, sent.headers["x-api-key"]) == (
        "pass",
        "/v1/messages",
        "key-1234",
    )
    assert (sent.json["model"], sent.json["system"]) == ("other", "Help.")
    assert sent.json["messages"][-1]["content"][0]["type"] == "tool_result"


def import_run(shop, body, answer, **fields):
    """One call, as OpenInference exports it."""
    given = {"input.value": body, "output.value": answer}
    attributes = {key: json.dumps(value) for key, value in given.items()}
    attributes["openinference.span.kind"] = "LLM"
    span = {
        "traceId": "ab" * 16,
        "spanId": "cd" * 8,
        "name": "Response",
        "startTimeUnixNano": "1760000000000000000",
        "endTimeUnixNano": "1760000001000000000",
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
        **fields,
    }
    shop.write("export.json", json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
    assert shop.run("import", "export.json").status == 0


HELLO = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
RESPONSE = {"object": "response", "id": "resp_1", "model": "m", "output": [HELLO]}


def test_a_server_without_the_responses_api_is_asked_in_chat(shop, direct):
    import_run(shop, {"model": "m", "input": "Hello", "store": True}, RESPONSE)

    def chat_only(request):
        return Response({}, 404) if request.path == "/v1/responses" else completion(says("Hi"))

    with serve(chat_only) as server:
        assert direct(provider={"url": f"{server.url}/v1"}).status == "pass"
    assert [request.json for request in server.requests] == [
        {"model": "m", "input": "Hello", "store": False},
        {"model": "m", "messages": [{"role": "user", "content": "Hello"}]},
    ]


SHOP = {"type": "namespace", "name": "shop", "tools": [{"type": "function", "name": "bash"}]}
BASH = {"type": "bash_20250124", "name": "bash"}


@pytest.mark.parametrize(
    ("api", "body", "answer"),
    [
        (
            "openai",
            {"input": "Hi", "tools": [SHOP]},
            RESPONSE | {"output": [{"type": "function_call", "call_id": "c", "name": "bash"}]},
        ),
        (
            "anthropic",
            {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}], "tools": [BASH]},
            {"type": "message", "content": [{"type": "tool_use", "id": "c", "name": "bash"}]},
        ),
    ],
)
def test_a_tool_that_the_request_declares_is_not_taken_for_lost(shop, direct, api, body, answer):
    import_run(shop, body | {"model": "m"}, answer, parentSpanId="ef" * 8)  # it lacks its root
    (trace,) = (shop.root / "traces").rglob("*.jsonl")
    with serve(lambda request: answer) as server:
        case = {"trace": str(trace), "expect": [{"never_calls": "bash"}]}
        result = direct(case, provider={"url": server.url, "api": api})
    assert (result.status, codes(result.cases[0])[0]) == ("fail", "call_forbidden")


def test_a_request_that_would_have_the_provider_act_is_never_sent(shop, direct):
    server = {"type": "mcp", "server_label": "crm", "require_approval": "never"}
    import_run(shop, {"model": "m", "input": "Refund it", "tools": [server]}, RESPONSE)
    result = direct()
    assert (result.status, codes(result.cases[0])) == ("inconclusive", ["remote_tools"])
    assert shop.model.requests == []


def test_a_request_that_another_vendor_has_no_form_for_is_not_sent(shop, direct):
    import_run(shop, {"model": "m", "input": "Hi", "tools": [{"type": "web_search"}]}, RESPONSE)
    (case,) = direct(provider={"api": "anthropic"}).cases
    assert (case.status, codes(case)) == ("inconclusive", ["request_not_rewritable"])
    assert shop.model.requests == []


@pytest.mark.parametrize(("status", "code"), [(401, "bad_key"), (400, "provider_error")])
def test_a_refusal_is_an_error_that_quotes_the_provider_but_not_the_key(shop, direct, status, code):
    shop.mark(shop.record(REFUND), call=2)
    shop.script(Response({"error": {"message": "no: key-1234"}}, status))
    result = direct(provider={"api_key": "key-1234"})
    (finding,) = shop.trials[0].findings
    assert (shop.trials[0].status, finding.code) == ("error", code)
    assert finding.message.endswith("no: …") and result.status != "pass"


@pytest.mark.parametrize(("key", "is_secret"), [("plain-looking-value", True), ("ollama", False)])
def test_an_answer_that_repeats_the_key_is_stored_without_it(shop, direct, key, is_secret):
    location = shop.record(says("Hello."))
    shop.script(says(f"Hello from {key}."))
    direct({"trace": location, "expect": [{"says": "Bye"}]}, provider={"api_key": key})
    stored = Path(shop.trials[0].trace).read_text()
    assert ("Hello from" in stored, key in stored) == (True, not is_secret)


def test_a_check_runs_in_a_worker(shop, direct):
    location = shop.record(says("Hello."))
    shop.write("checks.py", "import os\ndef where(seen): return f'{seen.said} in {os.getpid()}'")
    (case,) = direct({"trace": location, "expect": [{"check": "checks:where"}]}).cases
    assert (case.status, "['Hello.'] in " in case.findings[0].describe()) == ("fail", True)
    assert f" in {os.getpid()}" not in case.findings[0].describe()


def test_seed_chooses_among_agents(shop, direct):
    shop.record(SEARCH)
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    import_run(shop, asked, completion(says("Hi")))
    assert len(direct().cases) == 2
    assert len(direct(seed={"agent": "support"}).cases) == 1


def test_compare_replaces_the_system_text(shop, direct):
    direct({"trace": shop.record(SEARCH), "expect": [{"calls": "search_orders"}]})
    shop.write("terse.txt", "Be terse.\r\n".encode("utf-8-sig"))
    shop.script(
        lambda body: SEARCH if body["messages"][0]["content"] != "Be terse." else says("No")
    )
    ran = shop.run("compare", "live", "--b", "prompt=terse.txt", "--json")
    assert (ran.status, ran.json()["verdict"]) == (1, "worse")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, 'An eval needs "agent'),
        ({"agent": "a:b", "provider": {"url": "http://127.0.0.1:9"}}, "calls its own model"),
        ({"fakes": "a:b", "provider": {"url": "http://127.0.0.1:9"}}, '"fakes" needs "agent"'),
    ],
)
def test_a_suite_has_an_agent_or_a_provider(shop, keys, said):
    shop.write("suites/live.yaml", {"kind": "eval", "seed": {}} | keys)
    ran = shop.run("check")
    assert (ran.status, "suites/live.yaml:" in ran.err, said in ran.err) == (2, True, True)


def test_a_run_that_is_promoted_to_it_passes_while_the_model_does_the_same(shop, direct):
    location = shop.record(SEARCH, REFUND)
    direct()
    promoted = shop.run("promote", location, "--suite", "live")
    assert (promoted.status, "warning" in promoted.text) == (0, False)
    (case,) = shop.evaluate().cases
    assert (case.status, case.reference) == ("pass", False)
