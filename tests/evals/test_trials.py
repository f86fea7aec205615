import json
import re
import shutil
import textwrap
from itertools import cycle
from pathlib import Path

import httpx
import pytest
import yaml

from dejarun.jobs import open_history
from dejarun.trace.reader import read_trace
from tests.support.daemon import until
from tests.support.http import Response
from tests.support.model import calls, chat_model, completion, says

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))
OTHER_SEARCH = calls(("search_orders", {"customer_id": "C-8"}))
REFUND = calls(("refund", {"order_id": "A-1"}))
OTHER_REFUND = calls(("refund", {"order_id": "A-2"}))


def codes(result):
    return [finding.code for finding in result.findings]


def verdicts(result):
    """Less the control's notice, which most of these cases earn: see test_controls.py."""
    return [
        (case.status, *(code for code in codes(case) if code != "passes_by_doing_nothing"))
        for case in result.cases
    ]


def tool_results(shop):
    messages = shop.model.requests[-1].json["messages"]
    return [json.loads(message["content"]) for message in messages if message["role"] == "tool"]


def test_the_model_is_live_and_no_tool_body_runs(shop):
    trace = shop.record(SEARCH, REFUND)
    shop.suite(
        {"trace": trace, "expect": [{"calls": "refund"}]},
        repeat=2,
        prices={"input": 1e3, "output": 2e3},
    )
    result = shop.evaluate()
    assert (result.status, len(shop.model.requests), shop.log.read_text()) == ("pass", 6, "")
    assert (result.summary.input_tokens, result.summary.cost) == (60, pytest.approx(0.12))
    assert result.summary.pass_k == [1, 1]
    trial = read_trace(shop.trials[0].trace)
    assert trial.header.origin == read_trace(trace).header.id
    assert [call.source for call in trial.calls] == ["live", "recorded"] * 2 + ["live"]
    assert trial.problem is None


def test_a_read_gets_the_answer_recorded_after_the_same_writes(shop):
    shop.suite({"trace": shop.record(SEARCH, REFUND, SEARCH)})
    shop.script(SEARCH, SEARCH, SEARCH, REFUND, SEARCH, SEARCH)
    assert shop.evaluate().status == "pass"
    states = [result.get("state") for result in tool_results(shop)]
    assert states == ["paid"] * 3 + [None] + ["refunded"] * 2


def test_a_read_is_not_answered_from_the_other_side_of_a_write(shop):
    shop.suite({"trace": shop.record(REFUND, SEARCH)})
    shop.script(SEARCH)
    assert verdicts(shop.evaluate()) == [("inconclusive", "left_recording")]


def test_only_the_deciding_turn_is_live(shop):
    trace = shop.record(SEARCH, REFUND, SEARCH)
    expect = [{"calls": "refund"}, {"never_calls": "search_orders"}]
    shop.suite(
        {"trace": trace, "from_turn": 2, "turns": 1, "expect": expect}, env={"SHOP_PROMPT": "New"}
    )
    assert shop.evaluate().status == "pass"
    (request,) = shop.model.requests
    assert [message["role"] for message in request.json["messages"]][-2:] == ["assistant", "tool"]
    assert read_trace(shop.trials[0].trace).calls[-1].error.message == "turns_done"


def test_what_a_miss_leaves_decided(shop):
    trace = shop.record(SEARCH)
    shop.suite(
        {"trace": trace, "expect": [{"calls": "search_orders"}]},
        {"trace": trace, "expect": [{"never_calls": "search_orders"}]},
        {"trace": trace, "expect": [{"calls": "refund"}]},
        {"trace": trace, "expect": [{"never_calls": "refund"}]},
        {"trace": trace, "turns": 1, "expect": [{"calls": "refund"}]},
    )
    shop.script(*[OTHER_SEARCH] * 50)  # the agent swallows errors, and would loop
    statuses = [case.status for case in shop.evaluate().cases]
    assert statuses == ["pass", "fail", "inconclusive", "inconclusive", "fail"]
    assert (len(shop.model.requests), shop.log.read_text()) == (5, "")


@pytest.mark.parametrize(
    ("keys", "verdict", "bodies"),
    [
        ({"on_miss": "fail"}, ("fail", "left_recording"), 0),
        ({"on_miss": "live", "max_misses": 2}, ("pass",), 2),
        ({"on_miss": "live", "max_misses": 1}, ("inconclusive", "left_recording"), 1),
    ],
)
def test_on_miss(shop, keys, verdict, bodies):
    shop.suite({"trace": shop.record(SEARCH)}, **keys)
    shop.script(OTHER_SEARCH, calls(("search_orders", {"customer_id": "C-9"})))
    assert verdicts(shop.evaluate()) == [verdict]
    assert len(shop.log.read_text().splitlines()) == bodies


def test_a_stand_in_goes_to_the_model_and_never_to_a_live_tool(shop):
    shop.suite(
        {"trace": shop.record(question="I am mia@example.com")}, on_miss="live", max_misses=5
    )
    shop.script(calls(("search_orders", {"customer_id": "user1@redacted.example"})))
    assert verdicts(shop.evaluate()) == [("inconclusive", "stand_in_not_sent")]
    assert b"I am user1@redacted.example" in shop.model.requests[0].body
    assert shop.log.read_text() == ""


def test_a_trials_trace_and_findings_hold_no_secret(shop, monkeypatch):
    monkeypatch.setenv("HOUSE_WORD", "plain-looking-word")
    trace = shop.record(question="I am mia@example.com")
    expect = [{"never_says": "bob@example.com"}]
    shop.suite({"trace": trace, "expect": expect}, env={"SHOP_PROMPT": "${HOUSE_WORD}"})
    shop.script(says("Ask bob@example.com about plain-looking-word"))
    assert verdicts(shop.evaluate()) == [("fail", "text_forbidden")]
    stored = b"".join(f.read_bytes() for f in (shop.root / ".dejarun").rglob("*") if f.is_file())
    assert b"bob@" not in stored
    assert b"plain-looking" not in stored
    assert read_trace(shop.trials[0].trace).end.result.startswith("Ask user2@redacted.example")


def test_stubs_answer_ahead_of_the_recording(shop):
    stubs = [
        {"tool": "search_orders", "args": {"customer_id": "C-7"}, "result": []},
        {"tool": "refund", "result": None},
        {"tool": f"POST {shop.model.url.removeprefix('http://')}/ship", "result": {"ok": 1}},
    ]
    shop.suite({"trace": shop.record(SEARCH), "stubs": stubs})
    shop.script(
        SEARCH, OTHER_REFUND, calls(("notify", {"text": "hi"}), ("ship", {"order_id": "A-1"}))
    )
    assert shop.evaluate().status == "pass"
    assert (tool_results(shop), shop.log.read_text()) == ([[], None, {"sent": True}, {"ok": 1}], "")
    assert "/ship" not in [request.path for request in shop.model.requests]


@pytest.mark.parametrize(
    ("dry_run", "expected"),
    [(True, ("inconclusive", "write_unanswered")), (False, ("inconclusive", "write_blocked"))],
)
def test_a_write_with_no_answer_ends_the_trial(shop, dry_run, expected):
    shop.suite({"trace": shop.record(REFUND)}, dry_run=dry_run, on_miss="live", max_misses=9)
    shop.script(OTHER_REFUND)
    assert verdicts(shop.evaluate()) == [expected]
    assert shop.trials[0].status == ("inconclusive" if dry_run else "error")
    assert (len(shop.model.requests), shop.log.read_text()) == (1, "")


def test_a_hang_a_crash_and_an_exit_each_cost_one_trial(shop):
    shop.suite({"trace": shop.record()}, repeat=6, timeout="8s")
    replies = iter(["HANG", "ok", "CRASH", "ok", "EXIT", "ok"])
    shop.script(lambda body: says(next(replies)))
    assert shop.evaluate().status == "pass"
    assert [trial.status for trial in shop.trials] == ["error", "pass"] * 3


def test_a_rate_limit_is_retried_and_an_outage_is_no_verdict(shop):
    shop.suite({"trace": shop.record()}, repeat=2)
    busy = Response({"error": {"message": "slow down"}}, 429, {"retry-after": "0.01"})
    replies = iter([busy, busy, says("ok"), *[Response({}, 503, {"retry-after": "0"})] * 4])
    shop.script(lambda body: next(replies))
    shop.evaluate()
    assert [(t.status, *codes(t)) for t in shop.trials] == [("pass",), ("error", "provider_error")]
    assert len(shop.model.requests) == 7


def test_an_unreachable_model_is_an_error(shop):
    shop.suite({"trace": shop.record()})

    def hang_up(body):
        raise ConnectionError

    shop.script(hang_up)
    result = shop.evaluate()
    assert verdicts(result) == [("inconclusive", "provider_error")]
    assert "no_verdict" in codes(result)


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (Response({"error": {"message": "Incorrect key"}}, 401), "bad_key"),
        (Response({"error": {"code": "insufficient_quota"}}, 429), "quota_spent"),
    ],
)
def test_a_bad_key_or_spent_quota_stops_the_run_with_one_message(shop, response, code):
    trace = shop.record()
    shop.suite({"trace": trace}, {"trace": trace}, repeat=5)
    shop.script(response)
    result = shop.evaluate()
    assert (result.status, len(shop.model.requests)) == ("error", 1)
    assert {code, "no_verdict"} <= set(codes(result))
    assert repr(result).count(f"'{code}'") == 1


def test_the_budget_is_spread_over_the_cases(shop):
    trace = shop.record()
    shop.suite(*[{"trace": trace}] * 3, repeat=5, budget={"tokens": 60})
    result = shop.evaluate()
    assert sorted(case.trials.passed for case in result.cases) == [1, 1, 2]
    assert "budget_spent" in codes(result)
    shop.suite(*[{"trace": trace}] * 3, budget={"tokens": 1})
    assert sorted(verdicts(shop.evaluate())) == [("inconclusive", "not_run")] * 2 + [("pass",)]


def test_min_pass_rate_and_known_failing(shop, kept_workers):
    case = {"trace": shop.record(), "expect": [{"says": "yes"}]}
    shop.suite(case, repeat=4, min_pass_rate=0.75)
    replies = cycle(["yes", "no"])
    shop.script(lambda body: says(next(replies)))
    assert shop.evaluate().status == "fail"
    shop.suite(case | {"known_failing": True}, repeat=4, min_pass_rate=0.75)
    result = shop.evaluate()
    assert verdicts(result) == [("pass", "known_failing", "text_missing")]
    assert result.cases[0].trials.failed == 2
    shop.script(says("yes"))
    assert verdicts(shop.evaluate()) == [("pass", "now_passing")]


def test_a_bad_trace_spoils_only_its_own_case(shop):
    whole = shop.record()
    torn = shop.write("torn.jsonl", Path(whole).read_bytes().rsplit(b"\n", 2)[0] + b"\n")
    shop.suite(
        {"trace": shop.record(SEARCH)},
        {"trace": str(torn)},
        {"trace": str(shop.write("junk.jsonl", "junk"))},
        {"trace": whole, "from_turn": 9},
        {"trace": whole, "from_turn": 2, "expect": [{"never_calls": "refund"}]},
        {"trace": whole},
        env={"SHOP_VERSION": "2"},
    )
    shop.script()
    assert verdicts(shop.evaluate()) == [
        ("stale", "stale_trace"),
        ("inconclusive", "trace_incomplete"),
        ("error", "trace_unreadable"),
        ("error", "no_live_turn"),
        ("inconclusive", "no_live_turn"),
        ("pass",),
    ]


HANDS_OVER = """
    import multiprocessing, os, shop

    def serve(pipe):
        while order := pipe.recv():
            pipe.send(shop._use({"name": "refund", "arguments": order}))

    if start := os.environ.pop("START", None):  # a spawned child imports this too
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context(start)
        context.Process(target=serve, args=[theirs], daemon=True).start()

    def answer(question):
        ours.send('{"order_id": "A-1"}')
        ours.recv()
        return shop.answer(question)
"""


@pytest.mark.parametrize(("start", "turns"), [("fork", 1), ("spawn", 9)])
def test_a_write_in_a_process_started_at_import_neither_runs_nor_passes(shop, start, turns):
    shop.write("helper.py", HANDS_OVER)
    trace = shop.record(calls(("search_orders", {"customer_id": "C-7"})))
    case = {"trace": trace, "turns": turns, "expect": [{"never_calls": "refund"}]}
    shop.suite(case, agent="helper:answer", env={"START": start}, repeat=2, timeout="30s")
    shop.evaluate()
    assert [(t.status, codes(t)[0]) for t in shop.trials] == [("error", "call_blocked")] * 2
    assert shop.log.read_text() == ""


def test_an_agent_that_cannot_be_imported_gets_one_message(shop):
    shop.suite({"trace": shop.record()}, agent="shop:missing")
    result = shop.evaluate()
    assert (result.status, codes(result)) == ("error", ["agent_not_run", "no_verdict"])
    assert "live.yaml:2" in result.findings[0].message


def test_a_setup_that_cannot_be_imported_is_placed_at_its_own_line(shop):
    shop.suite({"trace": shop.record()}, setup="shop:missing")
    lines = (shop.root / "suites/live.yaml").read_text().splitlines()
    line = lines.index("setup: shop:missing") + 1
    assert f"live.yaml:{line}: shop:missing" in shop.evaluate().findings[0].message


def test_quick_trials_are_stored_while_a_slow_one_goes_on(shop):
    def third_waits(body):
        if len(shop.model.requests) == 3:
            with open_history(shop.load()) as store:
                (run,) = store.history("live", light=True)
                until(lambda: len(store.trials(run.id)) == 2, 20)
        return says("Done.")

    shop.suite({"trace": shop.record()}, repeat=3)
    shop.script(third_waits)
    shop.evaluate()
    assert [trial.status for trial in shop.trials] == ["pass"] * 3


def test_half_an_emoji_from_the_model_spoils_no_verdict(shop):
    trace = shop.record(calls(("refund", {"order_id": "A-1"})), says("Sorry \ud83d"))
    shop.suite({"trace": trace, "expect": [{"says": "refunded"}]})
    ran = shop.run("run")
    assert (ran.status, "1 fail" in ran.out) == (1, True), ran.text
    shop.mark(trace, call=2)
    ran = shop.run("promote", trace, "--suite", "live")
    assert ran.status == 0, ran.text


def test_a_request_too_large_to_read_is_not_sent_to_the_model(shop):
    source = """
        import os, dejarun, shop

        @dejarun.tool(effect="model")
        def ask():
            shop._client.post(os.environ["SHOP_URL"], content="[" * 200 + "]" * 200)

        answer = dejarun.agent(name="support")(lambda question: ask())
    """
    shop.write("deep.py", source)
    shop.suite({"trace": shop.record()}, agent="deep:answer")
    shop.evaluate()
    assert [(t.status, *codes(t)) for t in shop.trials] == [("error", "trace_incomplete")]
    assert shop.model.requests == []


def test_the_judge_and_a_check_see_the_live_run(shop):
    shop.write("checks.py", "def brief(seen):\n    return len(seen.result) < 20\n")
    trace = shop.record()
    rulings = iter(['{"reason": "rude", "verdict": "fail"}', *["no idea"] * 3])
    with chat_model(lambda body: says(next(rulings))) as judge:
        expect = [{"check": "checks:brief"}, {"judge": "It is polite."}]
        shop.suite(
            {"trace": trace, "expect": expect}, repeat=2, judge={"url": judge.url, "model": "j"}
        )
        shop.script(says("Go away."))
        shop.evaluate()
    assert [(t.status, *codes(t)) for t in shop.trials] == [
        ("fail", "judge_failed"),
        ("error", "judge_error"),
    ]
    assert b"Go away." in judge.requests[0].body


@pytest.mark.parametrize(
    "response",
    [
        Response({"error": {"message": "No such model", "code": "model_not_found"}}, 404),
        Response({"error": {"message": "Unsupported parameter"}}, 400),
        Response("<html>Sign in to the proxy</html>"),
        Response({"choices": []}),
    ],
)
def test_an_apology_for_a_model_that_gave_no_answer_is_no_pass(shop, response):
    shop.suite({"trace": shop.record(), "expect": [{"never_calls": "refund"}]}, agent="shop:polite")
    shop.script(response)
    result = shop.evaluate()
    assert verdicts(result) == [("inconclusive", "provider_error")]
    assert "no_verdict" in codes(result)


def test_a_refused_request_that_the_agent_raises_on_is_an_error_in_the_providers_words(shop):
    shop.suite({"trace": shop.record()})
    shop.script(Response({"error": {"message": "Too many tokens"}}, 400))
    result = shop.evaluate()
    assert verdicts(result) == [("inconclusive", "provider_error")]
    assert "HTTP 400: Too many tokens" in result.cases[0].findings[0].message


def test_an_agent_that_raises_after_meeting_its_expectations_fails(shop):
    shop.suite({"trace": shop.record(), "expect": [{"says": "refunded"}]})
    shop.script(says("RAISE refunded"))
    assert verdicts(shop.evaluate()) == [("fail", "agent_raised")]


def test_a_new_optional_parameter_leaves_a_case_runnable(shop):
    case = {"trace": shop.record(SEARCH, REFUND), "expect": [{"says": "done"}]}
    source = (shop.root / "shop.py").read_text()
    for grown, expected in (
        ("limit: int = 20", ("pass",)),
        ("limit: int", ("stale", "stale_trace")),
    ):
        shop.write(
            "shop.py", re.sub(r"(def (?:search_orders|refund)\(\w+: str)", rf"\1, {grown}", source)
        )
        shop.suite(case, env={"GROWN": grown})  # other workers, which import it again
        assert verdicts(shop.evaluate()) == [expected]


GUARDED = """
    import asyncio, os
    import httpx, dejarun

    async def ask(role, delay):
        await asyncio.sleep(delay)
        prompt = {"role": "system", "content": role + os.environ.get("EDIT", "")}
        async with httpx.AsyncClient(verify=False) as client:
            url = os.environ["SHOP_URL"] + "/v1/chat/completions"
            reply = await client.post(url, json={"model": "m", "messages": [prompt]})
        return reply.json()["choices"][0]["message"]["content"]

    @dejarun.agent
    async def answer():
        is_late = "EDIT" in os.environ
        both = await asyncio.gather(ask("main", 0.2 * is_late), ask("guard", 0.2 * (not is_late)))
        return await ask(" then ".join(both), 0)
"""


def test_requests_made_side_by_side_get_their_own_answers_after_a_prompt_edit(shop):
    shop.write("guarded.py", textwrap.dedent(GUARDED))
    shop.reply = lambda body: says("old " + body["messages"][0]["content"])
    shop.python("import asyncio, guarded; asyncio.run(guarded.answer())")
    (trace,) = shop.traces.list()
    shop.reply = lambda body: says("new " + body["messages"][0]["content"])
    wanted = {2: "old main then new guard", 3: "old main then old guard"}
    cases = (
        {"name": f"t{n}", "trace": trace.location, "from_turn": n, "expect": [{"says": text}]}
        for n, text in wanted.items()
    )
    shop.suite(*cases, agent="guarded:answer", env={"EDIT": " Be kind."})
    assert verdicts(shop.evaluate()) == [("pass",)] * 2


def test_an_agent_that_never_reaches_its_model_does_not_pass(shop, monkeypatch):
    shop.suite({"trace": shop.record(), "expect": [{"never_calls": "refund"}]}, agent="shop:polite")
    assert verdicts(shop.evaluate()) == [("pass",)]
    monkeypatch.delenv("SHOP_URL")
    assert verdicts(shop.evaluate()) == [("inconclusive", "no_live_turn")]


def test_coping_with_the_refusal_that_was_the_failure_is_a_pass(shop):
    refusal = Response({"error": {"message": "Too many tokens"}}, 400)
    with pytest.raises(httpx.HTTPStatusError):
        shop.record(refusal)
    shop.suite(seed={}, agent="shop:polite")
    assert verdicts(shop.evaluate()) == [("pass",)]


def test_a_misspelt_prohibition_does_not_pass(shop):
    trace = shop.record(REFUND)
    wrong = [
        {"never_calls": "refnd"},
        {"never_calls": {"tool": "refund", "args": {"order": "A-1"}}},
        {"max_calls": {"tool": "refunds", "count": 0}},
        {"never_calls": "close_account"},
        {"never_calls": {"tool": "notify", "args": {"text": "hi"}}},
    ]
    shop.suite(*({"trace": trace, "expect": [each]} for each in wrong))
    result = shop.evaluate()
    assert verdicts(result) == [
        *[("inconclusive", "unknown_name")] * 3,
        ("pass", "unknown_name"),
        ("pass",),
    ]
    remedies = [case.findings[0].remedy for case in result.cases[:2]]
    assert remedies == ['Did you mean "refund"?', "It has: order_id."]
    shop.suite({"trace": trace, "expect": wrong[:1]}, kind="replay")
    suite = yaml.safe_load((shop.root / "suites/live.yaml").read_text())
    shop.write("suites/live.yaml", {key: suite[key] for key in suite.keys() - {"repeat"}})
    assert verdicts(shop.evaluate()) == [("error", "unknown_name")]


def test_a_call_answers_to_the_name_that_the_model_was_shown(shop):
    asked = calls(("shop_refund", {"order_id": "A-1"}))
    shop.suite({"trace": shop.record(asked), "expect": [{"never_calls": "shop_refund"}]})
    assert verdicts(shop.evaluate()) == [("fail", "call_forbidden")]


def test_a_token_budget_that_cannot_be_counted_says_so(shop):
    shop.suite({"trace": shop.record()}, budget={"tokens": 1}, prices={"input": 1, "output": 1})
    assert "usage_unknown" not in codes(shop.evaluate())
    shop.script(Response(completion(says("Done.")) | {"usage": None}))
    assert "usage_unknown" in codes(shop.evaluate())


def test_a_quotation_that_is_cut_short_keeps_no_part_of_a_secret(shop, monkeypatch):
    monkeypatch.setenv("HOUSE_WORD", "plain-looking-word-of-some-length")
    case = {"trace": shop.record(), "expect": [{"says": "sorry"}]}
    shop.suite(case, env={"SHOP_PROMPT": "${HOUSE_WORD}"})
    shop.script(says("x" * 280 + " plain-looking-word-of-some-length"))
    assert shop.evaluate().cases[0].findings[0].detail.endswith("x …")
    stored = b"".join(f.read_bytes() for f in (shop.root / ".dejarun").rglob("*") if f.is_file())
    assert b"plain-look" not in stored


STREAMING = """
import json, os, dejarun, httpx

@dejarun.agent(name="support")
def answer(question):
    request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": question}]}
    url = os.environ["SHOP_URL"] + "/v1/chat/completions"
    for line in httpx.post(url, json=request, verify=False).iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")
"""


def test_a_secret_that_is_streamed_in_pieces_stays_out_of_a_trials_trace(shop, monkeypatch):
    monkeypatch.setenv("HOUSE_WORD", "walnuthazelpecan")
    shop.write("streaming.py", STREAMING)
    shop.suite({"trace": shop.record()}, agent="streaming:answer", env={"WORD": "${HOUSE_WORD}"})
    shop.script(says("the walnuthazelpecan is it"))
    assert shop.evaluate().status == "pass"
    kept = shop.trials[0].trace
    assert "zelp" not in Path(kept).read_text()
    assert "".join(read_trace(kept).end.result) == "the redacted-1-secret is it"


def test_a_trial_whose_trace_cannot_be_saved_keeps_its_verdict(shop, kept_workers):
    shop.suite({"trace": shop.record(), "expect": [{"says": "Done"}]})
    shop.evaluate()
    shutil.rmtree(folder := Path(shop.trials[0].trace).parent)
    folder.write_text("in the way")
    assert verdicts(shop.evaluate()) == [("pass", "trace_not_kept")]
    assert shop.trials[0].trace is None


def test_a_refusal_of_the_recorded_turns_is_told_from_other_refusals(shop):
    case = {"trace": shop.record(SEARCH), "expect": [{"says": "Done"}]}
    shop.suite(case | {"from_turn": 2}, case)
    shop.script(*[Response({"error": {"message": "Invalid signature in thinking"}}, 400)] * 2)
    assert verdicts(shop.evaluate()) == [
        ("inconclusive", "history_refused"),
        ("inconclusive", "provider_error"),
    ]


def test_an_answer_in_an_unknown_format_that_the_agent_hides_is_no_pass(shop):
    trace = shop.record(Response({"utterance": "I will refund it."}))
    shop.suite({"trace": trace, "expect": [{"never_calls": "refund"}]}, agent="shop:polite")
    assert verdicts(shop.evaluate()) == [("inconclusive", "answer_not_read")]


def test_a_history_that_the_recording_did_not_have_is_not_sent(shop):
    shop.suite({"trace": shop.record()})
    earlier = [{"role": "user", "content": "Hello"}, says("Hello again.")]
    source = (shop.root / "shop.py").read_text()
    shop.write("shop.py", source.replace("prompt},", f"prompt}}, *{earlier},"))
    assert verdicts(shop.evaluate()) == [("inconclusive", "history_differs")]
    assert shop.model.requests == []


def test_a_traces_folder_that_cannot_be_listed_is_an_error_of_the_job(shop):
    shop.suite(seed={})
    shop.write("traces", "not a folder")
    result = shop.evaluate()
    assert (result.status, codes(result)[0]) == ("error", "job_error")
    assert "traces.dir" in result.findings[0].message
