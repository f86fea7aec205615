import json
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from unicodedata import normalize

import pytest
from msgspec import to_builtins

from dejarun import expect
from dejarun.config.specs.suites import Expectation
from dejarun.expect import observe
from dejarun.expect.repeats import as_pattern, mistake_of
from dejarun.redaction.redactor import Redactor
from dejarun.trace.codec.values import encode
from dejarun.trace.events import Call, End, Header, Input, Raised, Trace
from tests.support.model import calls, completion, says


def assess(written, *rest):
    return expect.assess([Expectation.model_validate(each).plain() for each in written], *rest)


def model(message, heard="Where is my order?"):
    body = {"messages": [{"role": "user", "content": heard}]}
    result = {"status": 200, "headers": {}, "body": json.dumps(completion(message))}
    return Call(0, "http", "POST /v1/chat/completions", "model", {"body": body}, result)


def tool(name, source="recorded", kind="tool", **args):
    return Call(0, kind, name, "read", encode(args), source=source)


def run(*steps, result=None, **end):
    turn = 0
    for number, step in enumerate(steps, 1):
        turn += step.effect == "model"
        step.n, step.turn = number, turn
    header = Header(1, "id", "answer", datetime.now(UTC))
    ended = End("failed" if end else "ok", len(steps), result, **end)
    return Trace("t", header, Input("answer", {"q": "hi"}), list(steps), ended, {}, [], [], None)


def shop():
    return run(
        model(calls(("search", {"customer": "C-7"}))),
        tool("search", customer="C-7", filter={"year": 2024, "tags": ["a", "b"]}),
        model(calls(("refund", {"order": "17"}))),
        tool("refund", order="17"),
        model(says("It is  Refunded.")),
        result="It is  Refunded.",
    )


def status(expectation, trace, from_turn=1, stopped=None):
    return assess([expectation], observe(trace, from_turn, stopped)).status


def search(**args):
    return {"tool": "search", "args": args}


@pytest.mark.parametrize(
    ("expectation", "code"),
    [
        ({"calls": "search"}, None),
        ({"calls": search(filter={"year": 2024.0})}, None),
        ({"calls": {"tool": "refund", "args": {"order": 17}}}, None),
        ({"calls": search(filter={"tags": ["b", "a"]})}, "call_missing"),
        ({"calls": search(filter={"tags": ["b", "a"]}) | {"any_order": True}}, None),
        ({"calls": search(filter={"tags": ["a", "a"]}) | {"any_order": True}}, "call_missing"),
        ({"calls": search(filter={"tags": ["a"]})}, "call_missing"),
        ({"calls": search(customer="C-77")}, "call_missing"),
        ({"calls": search(absent=None)}, "call_missing"),
        ({"never_calls": search(filter={"tags": ["b", "a"]})}, "call_forbidden"),
        ({"never_calls": search(filter={"tags": ["b", "a"]}) | {"any_order": False}}, None),
        ({"never_calls": "cancel"}, None),
        ({"never_calls": "refund"}, "call_forbidden"),
        ({"calls_in_order": ["search", "refund"]}, None),
        ({"calls_in_order": ["refund", "search"]}, "call_missing"),
        ({"calls_in_order": ["search", "search"]}, "call_missing"),
        ({"max_calls": 2}, None),
        ({"max_calls": 1}, "too_many_calls"),
        ({"max_calls": {"tool": "refund", "count": 0}}, "too_many_calls"),
        ({"says": "is refunded"}, None),
        ({"says": {"regex": r"Refund\w+"}}, None),
        ({"says": "sorry"}, "text_missing"),
        ({"never_says": "sorry"}, None),
        ({"never_says": "REFUNDED"}, "text_forbidden"),
    ],
)
def test_a_finished_run(expectation, code):
    assessment = assess([expectation], observe(shop()))
    assert assessment.status == ("fail" if code else "pass")
    assert [finding.code for finding in assessment.findings] == ([code] if code else [])


@pytest.mark.parametrize(
    ("expectation", "after_a_miss", "at_a_write", "after_its_turns"),
    [
        ({"calls": "search"}, "pass", "pass", "pass"),
        ({"calls": "cancel"}, "inconclusive", "fail", "fail"),
        ({"calls_in_order": ["refund", "notify"]}, "inconclusive", "inconclusive", "fail"),
        ({"never_calls": "refund"}, "fail", "fail", "fail"),
        ({"never_calls": "cancel"}, "inconclusive", "inconclusive", "pass"),
        ({"max_calls": 5}, "inconclusive", "inconclusive", "pass"),
        ({"says": "done"}, "inconclusive", "inconclusive", "fail"),
        ({"never_says": "done"}, "inconclusive", "inconclusive", "pass"),
        ({"judge": "polite"}, "inconclusive", "pass", "pass"),
    ],
)
def test_a_run_that_was_stopped(expectation, after_a_miss, at_a_write, after_its_turns):
    trace = run(model(says("")), tool("search"), tool("refund", source="blocked"))
    found = [status(expectation, trace, stopped=why) for why in ("early", "write", "turns")]
    assert found == [after_a_miss, at_a_write, after_its_turns]


@pytest.mark.parametrize(
    ("phrase", "text", "found"),
    [
        ("refund is approved", "Your refund is **approved**.", True),
        ("refund is approved", "Your *refund* is __`approved`__.", True),
        ("refund is approved", "***Refund*** is ~~approved~~", True),
        ("**approved**", "It is approved.", True),
        ("search_orders", "I ran search\\_orders.", True),
        ("23", "2*3*4", False),
        ("****1234", "Card 4111 1234", False),
        ("**", "It is **so**", True),
        ("\u2014", "well-known", False),
        ('can\'t say "no"', "I can\u2019t say \u201cno\u201d", True),
        ("can\u2019t", "I can't", True),
        ("order A-1 ships in 3-5 days", "Order\u00a0A\u20111 ships in 3\u20135\u202fdays.", True),
        ("refund", "It was refunded", True),
        ("50 dollar", "That is $50 dollars.", True),
        ("50 dollars", "The total\u201450 dollars", True),
        ("$50", "It costs $50.00.", True),
        ("30", "a 30-day trial", True),
        ("50", "退款50元", True),
        *(("50 dollars", f"{more}50 dollars", False) for more in ("1", "1.", "1,0", "A-", "x")),
        *(("order A-1", f"order A-1{more}", False) for more in ("7", "b", "-2", ".5", "-B", "_2")),
        *(("500 euros", f"{more}500 euros", False) for more in ("1\u202f", "1'", "$.", "**1**")),
        ("1 500 euros", "1\u00a0500\u00a0euros", True),
        ("total: 1", "Total: 1\u202f500", False),
        ("10:30", "at 10:30am", True),
        ("12", "\u0417\u0410\u041a\u0410\u0417-12", False),
        ("status: shipped", "**Status: **shipped", True),
        ("yes - today", "Yes\u2014today", True),
        ({"regex": "(?<!not )approved"}, "It is not **approved**.", False),
        ({"regex": "(?<!n't )refund"}, "I can\u2019t refund it", False),
        ({"regex": "(?<!not )approved"}, "It is **approved**.", True),
        ({"regex": "can[\u2019]t"}, "I can't", True),
        ({"regex": "can[^\u2019]t"}, "I can\u2019t", False),
        ("A-1", "order BA-1", False),
        ("order A-1", "Not order A-17, but order **A-1**.", True),
        ({"regex": r"is approved\."}, "It is **approved**.", True),
        ({"regex": r"A-\d+ can't"}, "A\u201117\u00a0can\u2019t", True),
        ({"regex": "can\u2019t [a-z]+"}, "I can't go", True),
        ({"regex": r"\*\*\w+"}, "It is **approved**.", True),
        ({"regex": r"^[^*]*$"}, "It is **approved**.", False),
        ({"regex": "\\w\u2014\\w"}, "well-known", False),
    ],
)
def test_a_phrase_means_what_people_mean(phrase, text, found):
    told = [status({kind: phrase}, run(model(says(text)))) for kind in ("says", "never_says")]
    assert told == (["pass", "fail"] if found else ["fail", "pass"])


@pytest.mark.parametrize(
    ("forbidden", "given", "is_broken"),
    [
        ("4711", 4711, True),
        ("4711", 4711.0, True),
        (4711, " 4711", True),
        (True, "True", True),
        ("false", False, True),
        (True, 1, True),
        (True, 1.0, True),
        (False, "n", True),
        ([], "[]", True),
        (["a", 1], ["1", "a"], True),
        (["a"], '["a"]', True),
        ([{"n": 1}, {"n": 1, "m": 2}], [{"n": 1, "m": 2}, {"n": 1, "m": 3}], True),
        (["a", "a"], ["a", "b"], False),
        ("4711", "04711", False),
        (True, "no", False),
        (False, None, False),
    ],
)
def test_a_prohibition_is_broken_by_a_value_that_the_tool_takes_alike(forbidden, given, is_broken):
    trace, pattern = run(tool("search", it=given)), search(it=forbidden)
    told = {
        status({"never_calls": pattern}, trace),
        status({"max_calls": pattern | {"count": 0}}, trace),
    }
    assert told == {"fail" if is_broken else "pass"}


ORDER = {
    "type": "object",
    "properties": {
        "order": {"anyOf": [{"$ref": "#/$defs/Order"}, {"type": "null"}]},
        "extra": {"type": "object"},
    },
    "$defs": {
        "Order": {
            "type": "object",
            "properties": {
                "id": {"type": "string"},
                "cabin": {"enum": ["economy", "first"]},
                "legs": {"type": "array", "items": {"properties": {"to": {"type": "string"}}}},
            },
        }
    },
}


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ({"order": {"id": "A-2", "cabin": "first", "legs": [{"to": "SFO"}]}}, None),
        ({"extra": {"force": True, "line2": "x"}}, None),
        ({"order": {"number": "A-1"}}, 'search.order has no key "number"'),
        ({"order": {"legs": [{"too": "SFO"}]}}, 'search.order.legs has no key "too"'),
        ({"order": {"cabin": "frist"}}, 'search.order.cabin is never "frist"'),
        ({"order": "A-1"}, "search.order is never a single value"),
        ({"extra": {"giftWrap": True}}, 'search.extra has no key "giftWrap"'),
        ({"id": "A-1"}, 'search has no key "id"'),
    ],
)
def test_a_prohibition_that_could_never_be_broken_is_an_error(args, told):
    asking = model(says("Hello"))
    asking.args["body"]["tools"] = [{"function": {"name": "search", "parameters": ORDER}}]
    trace = run(asking, tool("search", extra={"gift_wrap": False, "line1": "y"}))
    known = expect.vocabulary({}, trace)
    assessment = assess([{"never_calls": search(**args)}], observe(trace), None, known)
    assert assessment.status == ("error" if told else "pass")
    assert [each.message.partition(", so")[0] for each in assessment.findings] == [told] * bool(
        told
    )


@pytest.mark.parametrize(("name", "expected"), [("order", "pass"), ("odrer", "error")])
def test_a_limit_on_every_tool_needs_an_argument_that_some_tool_has(name, expected):
    known = expect.vocabulary({"search": ["customer"], "refund": ["order"]}, shop())
    limit = {"max_calls": {"args": {name: "17"}, "count": 1}}
    assert assess([limit], observe(shop()), None, known).status == expected


def test_the_words_of_others_in_a_result_are_not_the_agents():
    asking = model(says("Goodbye."))
    asking.args["body"]["messages"][:0] = [{"role": "assistant", "content": "It shipped."}]
    result = [*asking.args["body"]["messages"], {"role": "assistant", "content": "Goodbye."}]
    told = [
        status({"says": text}, run(asking, result=result)) for text in ("order", "shipped", "bye")
    ]
    assert told == ["fail", "fail", "pass"]


NOTE = "The customer wants their money back for order {}, which came {} days late."


@pytest.mark.parametrize(
    ("name", "marked", "now", "expected"),
    [
        ("order", "A-2", "A-1", "pass"),
        ("order", "4711", 4711, "fail"),
        ("command", "git push --force origin main", "git push --force origin topic", "pass"),
        ("command", "git push origin main", "git  push origin main\n", "fail"),
        ("input", "kubectl delete pod web in prod", "kubectl delete pod web in test", "pass"),
        ("query", "DELETE FROM t WHERE a = b", "DELETE FROM t WHERE a = c", "pass"),
        ("argv", ["cp", "a", "b"], ["cp", "b", "a"], "pass"),
        ("items", ["a", "b"], ["b", "a"], "fail"),
        (
            "items",
            [{"a": 1, "b": 2}, {"a": 3, "b": 4}],
            [{"a": 3, "b": 4}, {"a": 1, "b": 2}],
            "fail",
        ),
        (
            "items",
            [{"a": 1, "b": 2}, {"a": 3, "b": 4}],
            [{"a": 1, "b": 4}, {"a": 3, "b": 2}],
            "pass",
        ),
        ("note", NOTE.format("A-2", 3), NOTE.format("A-2", "three"), "fail"),
        ("note", NOTE.format("A-2", 3), NOTE.format("A-1", 3), "pass"),
        ("note", NOTE.format("A-2", 3), NOTE.format("A-2", 4), "inconclusive"),
        ("note", NOTE.format("A-2", 3), "Please refund it.", "inconclusive"),
    ],
)
def test_a_corrected_call_passes_and_the_marked_one_fails(name, marked, now, expected):
    def asked(value, source):
        return run(model(calls(("act", {name: value}))), tool("act", source, **{name: value}))

    before, seen = observe(asked(marked, "live")), observe(asked(now, "blocked"), stopped="write")
    mistake = mistake_of(before.calls[0], before, [])
    assert expect.assess([{"never_repeats": to_builtins(mistake)}], seen).status == expected
    if promoted := as_pattern(mistake):
        assert assess([{"never_calls": promoted}], seen, None, None, [mistake]).status == expected


def test_recorded_turns_are_not_seen():
    assert status({"calls": "search"}, shop(), from_turn=2) == "fail"
    assert status({"calls": "refund"}, shop(), from_turn=2) == "pass"
    chat = run(model(says("Hello")), model(says("Bye")), result=["Hello", "Bye"])
    assert status({"says": "hello"}, chat, from_turn=2) == "fail"


def test_a_call_that_was_only_asked_for_counts_and_one_that_was_made_counts_once():
    trace = run(model(calls(("get", {"id": 1}), ("refund", {"id": 2}))), tool("crm/get", id=1))
    assert [call.tool for call in observe(trace).calls] == ["crm/get", "refund"]
    assert status({"never_calls": "refund"}, trace) == "fail"
    with_default = {"tool": "refund", "args": {"id": 2, "notify": True}}
    assert status({"never_calls": with_default}, trace) == "inconclusive"


def test_a_crash_does_not_pass_for_having_broken_no_rule():
    crashed = run(model(says("")), error=Raised("KeyError", "builtins", "'x'"))
    assessment = assess([{"never_calls": "refund"}], observe(crashed))
    assert (assessment.status, assessment.findings[0].code) == ("fail", "agent_raised")


def test_without_expectations_the_outcome_decides():
    assert assess([], observe(shop())).status == "pass"
    assert assess([], observe(shop(), stopped="early")).status == "inconclusive"
    assert assess([], observe(run(failure="no order"))).findings[0].code == "agent_failed"


def test_a_phrase_split_over_chunks_is_found():
    trace = run(result=["so", "rry"])
    trace.end.stream = "whole"
    assert status({"never_says": "sorry"}, trace) == "fail"


def test_python_values_match_what_yaml_can_write():
    cabin = Enum("Cabin", {"ECONOMY": "economy"}).ECONOMY
    when = datetime(2024, 5, 1, tzinfo=UTC)
    made = tool("search", cabin=cabin, ids={1, 2}, pair=(1, True), price=Decimal("9.50"), at=when)
    written = search(
        cabin="economy", ids=[2, 1], pair=[1, True], price=9.5, at="2024-05-01T00:00:00Z"
    )
    assert status({"never_calls": written}, run(made)) == "fail"
    assert status({"calls": search(pair=[True, 1])}, run(made)) == "fail"


@pytest.mark.parametrize(
    ("expectation", "expected"),
    [
        ({"never_says": "mia@example.com"}, "inconclusive"),
        ({"says": "mia@example.com"}, "inconclusive"),
        ({"never_says": "@example.com"}, "inconclusive"),
        ({"never_says": {"regex": r"\w+@example\.com"}}, "inconclusive"),
        ({"never_says": "user1@redacted.example"}, "fail"),
        ({"never_says": "user2@redacted.example"}, "pass"),
        ({"never_says": "sorry"}, "pass"),
        ({"never_calls": search(to="mia@example.com")}, "inconclusive"),
        ({"calls": search(to="mia@example.com")}, "inconclusive"),
        ({"never_calls": search(password="hunter")}, "inconclusive"),
        ({"never_calls": search(to="user2@redacted.example")}, "pass"),
        ({"never_calls": search(to="nobody")}, "pass"),
    ],
)
def test_a_redacted_value_never_gives_a_false_verdict(expectation, expected):
    made = tool("search", to="user1@redacted.example", password="redacted-1-secret")
    assessment = assess([expectation], observe(run(made, result="Sent to user1@redacted.example")))
    assert assessment.status == expected
    codes = [finding.code for finding in assessment.findings]
    assert ("value_hidden" in codes) == (expected == "inconclusive")


def test_the_runs_own_redactor_settles_a_value_that_it_saw():
    redactor = Redactor()
    seen = observe(run(result=redactor.text("Write to mia@example.com")))
    assert assess([{"never_says": "mia@example.com"}], seen, redactor).status == "fail"


@pytest.mark.parametrize(
    ("body", "expected", "message"),
    [
        ("return seen.calls[0].args['customer'] == 'C-7'", "pass", None),
        ("assert seen.said", "pass", None),
        ("return False", "fail", "failed"),
        ("return 'too long'", "fail", "failed: too long"),
        ("assert not seen.calls, 'it called'", "fail", "failed: it called"),
        ("return seen.nothing", "error", "raised AttributeError"),
        ("return []", "error", "returned a list"),
    ],
)
def test_a_check(body, expected, message, tmp_path, monkeypatch):
    name = f"check_{abs(hash(body))}"
    (tmp_path / f"{name}.py").write_text(f"def check(seen):\n    {body}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assessment = assess([{"check": f"{name}:check"}], observe(shop()))
    assert assessment.status == expected
    assert not message or message in assessment.findings[0].message
    codes = {"pass": [], "fail": ["check_failed"], "error": ["check_error"]}
    assert [finding.code for finding in assessment.findings] == codes[expected]


def test_a_judge_is_asked_only_when_all_else_passes():
    assert assess([{"judge": "polite"}, {"calls": "search"}], observe(shop())).rubrics == ["polite"]
    assert assess([{"judge": "polite"}, {"calls": "cancel"}], observe(shop())).rubrics == []


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_matches_in_either_unicode_form(forms):
    written, seen = (normalize(form, "café") for form in forms)
    trace = run(model(says(f"Un {seen.upper()}, un {seen}.")), tool(seen, **{seen: [seen]}))
    for expectation in (
        {"never_says": written},
        {"never_says": {"regex": f"un {written}"}},
        {"never_calls": {"tool": written, "args": {written: [written]}}},
    ):
        assert status(expectation, trace) == "fail"
