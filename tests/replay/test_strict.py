from contextlib import suppress
from datetime import datetime

import httpx
import pytest

import dejarun
from tests.support.http import Response, serve
from tests.support.model import chat_model, says
from tests.support.runs import diverges, lines, recorded, replayed

ran = []


@pytest.fixture(autouse=True)
def forget_what_ran():
    ran.clear()


@dejarun.tool(effect="read")
def search(customer: str, date: str = "today", filters: object = None) -> str:
    ran.append("search")
    return f"orders of {customer}"


@dejarun.tool(effect="write")
def pay(order: str) -> str:
    ran.append("pay")
    return f"paid {order}"


def test_a_poll_is_answered_in_recorded_order_and_each_answer_once(path):
    states = iter(["pending", "pending", "done"])
    poll = dejarun.tool(effect="read")(lambda: next(states))
    recorded(path, lambda: [poll() for _ in range(3)])
    assert replayed(path, lambda: [poll() for _ in range(3)]) == ["pending", "pending", "done"]
    with diverges(path, "extra_call"):
        [poll() for _ in range(4)]
    with diverges(path, "call_not_made"):
        poll(), poll()


def test_a_miss_names_its_cause_and_the_nearest_recorded_call(path):
    recorded(path, lambda: (search("C-1", "monday"), search("C-7")))
    with diverges(path, "unrecorded_call") as caught:
        search("C-77")
    assert str(caught.value).splitlines() == [
        "run diverged at call 1 (cause: code; prompt, model and tool schemas are unchanged): "
        "search was called with arguments that the trace does not hold",
        "  nearest recorded: call 2, search",
        '    customer: recorded "C-7", now "C-77"',
    ]


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
def test_a_swallowed_miss_is_raised_again_when_the_block_ends(path, swallowed):
    recorded(path, search, "C-7")
    with diverges(path, "unrecorded_call"):
        with suppress(swallowed):
            search("C-8")
        search("C-7")
    assert ran == ["search"]


def test_an_agent_that_retries_every_miss_for_ever_is_stopped(path):
    recorded(path, search, "C-7")
    with diverges(path, "unrecorded_call"):
        while True:
            with suppress(Exception):
                search("C-8")


def test_the_key_is_the_bound_arguments_in_any_spelling(path):
    recorded(path, search, "C-7", "today", {"a": {1, 2, 300}, "b": 2})
    with dejarun.replay(path):
        assert search(filters={"b": 2, "a": {300, 2, 1}}, customer="C-7") == "orders of C-7"


def test_no_argument_is_ignored_for_its_name(path):
    recorded(path, search, "C-7", date="2026-01-05")
    with diverges(path, "unrecorded_call") as caught:
        search("C-7", date="2026-01-06")
    assert "Only a timestamp or UUID differs" in str(caught.value)


def test_what_is_declared_ignored_is_left_out_and_listed_in_the_header(path):
    @dejarun.tool(effect="read", ignore=["request_id", "messages[*].run_id"])
    def send_on(messages, request_id):
        return 1

    recorded(path, send_on, [{"text": "a", "run_id": 1}], 1)
    assert replayed(path, lambda: send_on([{"text": "a", "run_id": 2}], 2)) == 1
    assert "send_on: messages[*].run_id" in lines(path)[0]["ignored"]
    with diverges(path, "unrecorded_call"):
        send_on([{"text": "b", "run_id": 1}], 1)


def test_a_method_replays_on_another_instance(path):
    class Shop:
        @dejarun.tool(effect="read")
        def identity(self, prefix):
            return f"{prefix}{id(self)}"

    first, second = Shop(), Shop()
    assert recorded(path, first.identity, "a") == replayed(path, lambda: second.identity("a"))


def test_a_write_is_blocked_or_answered_and_never_run(path):
    recorded(path, pay, "A-1")
    with diverges(path, "write_blocked"):
        pay("A-1")
    assert replayed(path, lambda: pay("A-1"), dry_run=True) == "paid A-1"
    with diverges(path, "unrecorded_call", dry_run=True):
        pay("A-2")
    with diverges(path, "unrecorded_call", dry_run=True), dejarun.record(path.with_name("b")):
        pay("A-2")
    assert ran == ["pay"]


def test_a_read_that_holds_a_write_is_gated_as_one_and_consumes_it(path):
    checkout = dejarun.tool(effect="read", name="checkout")(lambda: pay("A-1"))
    recorded(path, checkout)
    with diverges(path, "write_blocked"):
        checkout()
    assert replayed(path, checkout, dry_run=True) == "paid A-1"
    assert ran == ["pay"]


@pytest.mark.parametrize(
    ("order", "is_faithful"),
    [("baXYc", True), ("aXbYc", False), ("abYXc", False), ("abXcY", False), ("cabXY", False)],
)
def test_reads_may_swap_but_nothing_crosses_a_write(path, order, is_faithful):
    def work(steps):
        for step in steps:
            (pay if step.isupper() else search)(step)

    recorded(path, work, "abXYc")
    if is_faithful:
        replayed(path, lambda: work(order), dry_run=True)
    else:
        with diverges(path, "out_of_order", dry_run=True):
            work(order)
    assert len(ran) == 5


def test_the_outcome_and_the_input_are_part_of_the_run(path):
    def version(suffix, failure=None):
        @dejarun.agent(name="shop")
        def agent(customer):
            if failure:
                dejarun.fail(failure)
            return search("C-7") + suffix

        return agent

    recorded(path, version("."), "C-7")
    for code, agent, customer in [
        ("outcome_changed", version("!"), "C-7"),
        ("outcome_changed", version(".", "unsure"), "C-7"),
        ("input_changed", version("."), "C-8"),
        ("agent_not_called", search, "C-7"),
    ]:
        with diverges(path, code):
            agent(customer)


def test_a_recorded_failure_that_happens_again_is_a_faithful_replay(path):
    broken = dejarun.agent(name="shop")(lambda: int(search("C-7")))
    with pytest.raises(ValueError):
        recorded(path, broken)
    with pytest.raises(ValueError, match="orders of C-7"):
        replayed(path, broken)
    with diverges(path, "outcome_changed"):
        dejarun.agent(name="shop")(lambda: search("C-7"))()


def test_time_and_chance_are_real_while_recording_and_the_same_in_replay(path):
    def draw():
        return dejarun.now(), dejarun.uuid4(), dejarun.uuid4(), dejarun.rng().random()

    first = recorded(path, draw)
    assert abs(first[0] - datetime.now().astimezone()).total_seconds() < 60
    assert replayed(path, draw) == first
    assert set(first[1:]).isdisjoint(recorded(path, draw)) and first[1] != first[2]


def test_a_post_matches_on_its_body_and_a_get_on_its_query(path):
    def work(body, query):
        with httpx.Client() as client:
            return client.post(server.url, json=body).text, client.get(server.url + query).text

    with serve(lambda request: Response(request.method)) as server:
        recorded(path, work, {"a": 1, "b": 2}, "?x=1&y=2")
        again = replayed(path, lambda: work({"b": 2, "a": 1}, "?y=2&x=1"), dry_run=True)
        for body, query in [({"a": 1, "b": 3}, "?x=1&y=2"), ({"a": 1, "b": 2}, "?x=1&y=3")]:
            with diverges(path, "unrecorded_call", dry_run=True):
                work(body, query)
        with diverges(path, "write_blocked"):
            work({"a": 1, "b": 2}, "?x=1&y=2")
    assert (again, len(server.requests)) == (("POST", "GET"), 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"system": "Be long."}, "prompt"),
        ({"model": "m-2"}, "model"),
        ({"parameter": "b"}, "tool_schema"),
        ({"question": "Why?"}, "code"),
    ],
)
def test_a_changed_model_request_names_what_changed(path, change, cause):
    def ask(url, system="Be brief.", model="m-1", parameter="a", question="Where?"):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        function = {"name": "f", "parameters": {"properties": {parameter: {}}}}
        body = {"model": model, "messages": messages}
        body["tools"] = [{"type": "function", "function": function}]
        return httpx.post(f"{url}/v1/chat/completions", json=body, verify=False).json()

    with chat_model(lambda body: says("Here.")) as model:
        answer = recorded(path, ask, model.url)
    assert replayed(path, lambda: ask("http://127.0.0.1:9")) == answer
    with diverges(path, "unrecorded_call") as caught:
        ask(model.url, **change)
    assert caught.value.findings[0].cause == cause


ASKED = {"messages": [{"role": "user", "content": "Where?"}], "model": "m", "n": 1}


@pytest.mark.parametrize(
    ("body", "is_faithful"),
    [
        (ASKED, True),
        (dict(reversed(ASKED.items())), True),
        (ASKED | {"messages": [{"content": "Where?", "role": "user"}]}, True),
        (ASKED | {"n": True}, False),
        (ASKED | {"n": 1.0}, False),
        (ASKED | {"seed": None}, False),
        ({"messages": ASKED["messages"], "model": "m"}, False),
    ],
)
def test_a_model_request_matches_in_any_key_order_and_on_nothing_less(path, body, is_faithful):
    def ask(body):
        return httpx.post(f"{model.url}/v1/chat/completions", json=body, verify=False).json()

    with chat_model(lambda body: says("Here.")) as model:
        answer = recorded(path, ask, ASKED)
    if is_faithful:
        assert replayed(path, lambda: ask(body)) == answer
    else:
        with diverges(path, "unrecorded_call"):
            ask(body)


def test_a_run_has_its_recorded_id_again(path):
    answer = dejarun.agent(lambda: dejarun.current_run().id)
    with dejarun.record(path) as recording:
        answer()
    with dejarun.replay(path):
        assert answer() == recording.id
