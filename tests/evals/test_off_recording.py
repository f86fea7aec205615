"""Verdicts for trials that leave their recording: borrowed reads, fakes and `on_miss`."""

import json
import os
import re
from pathlib import Path

import pytest

from dejarun.trace.reader import read_trace
from tests.support import REPO
from tests.support.cli import Project
from tests.support.http import Response
from tests.support.model import calls, chat_model, says
from tests.support.runs import python

REFUND = calls(("refund", {"order_id": "A-1"}))
BORROW = {"tools": ["search_*"]}
EXPECT = [{"says": "paid"}]


def search(customer):
    return calls(("search_orders", {"customer_id": customer}))


def echo(body):
    return says(body["messages"][-1]["content"])


def verdict(shop, *turns):
    shop.script(*turns, echo)
    (case,) = shop.evaluate().cases
    assert shop.log.read_text() == ""
    return case.status


def test_a_missed_read_is_borrowed_and_stays_pinned(shop, kept_workers):
    case, lender = (
        {"trace": shop.record(search("C-7")), "expect": EXPECT},
        shop.record(search("C-8")),
    )
    shop.suite(case)
    assert verdict(shop, search("C-8")) == "inconclusive"
    assert 'search_orders ended 1 trial. Answer it with "borrow"' in shop.run("run").out

    shop.suite(case, borrow=BORROW)
    assert verdict(shop, search("C-8")) == "pass"
    (read,) = (call for call in read_trace(shop.trials[0].trace).calls if call.kind == "tool")
    assert read.borrowed == read_trace(lender).header.id

    newer = Path(shop.record(search("C-8")))
    newer.write_text(newer.read_text().replace("paid", "lost"))
    os.remove(lender)
    assert verdict(shop, search("C-8")) == "pass"


def test_pins_of_format_1_still_answer(shop):
    trace = shop.record(search("C-7"))
    text = (REPO / "tests/fixtures/borrowed-1.json").read_text()
    with shop.runner() as runner:
        note = json.loads(text.replace("CASE", read_trace(trace).header.id))
        runner.store.set_note("live", "borrowed", note)
    shop.suite({"trace": trace, "expect": EXPECT}, borrow=BORROW)
    assert verdict(shop, search("C-8")) == "pass"


@pytest.mark.parametrize(
    ("lent", "asked", "keys"),
    [
        ([REFUND, search("C-8")], [search("C-8")], {}),
        ([search("C-8")], [REFUND, search("C-8")], {}),
        ([search("ann@shop.com")], [search("user1@redacted.example")], {}),
        ([search("C-8")], [search("C-8")], {"tools": ["get_*"]}),
        ([search("C-8")], [search("C-8")], {"tag": "task"}),
    ],
)
def test_what_is_never_borrowed(shop, lent, asked, keys):
    shop.suite({"trace": shop.record(REFUND), "expect": EXPECT}, borrow=BORROW | keys)
    shop.record(*lent)
    assert verdict(shop, *asked) == "inconclusive"


@pytest.mark.parametrize(("tool", "status"), [("search_*", "fail"), ("other", "inconclusive")])
def test_on_miss_may_name_a_tool(shop, tool, status):
    shop.suite({"trace": shop.record(), "expect": EXPECT}, on_miss={tool: "fail"})
    assert verdict(shop, search("C-8")) == status


FAKES = """
    import subprocess

    class Shop:
        def __init__(self, question):
            self.state = "paid"

        def refund(self, order_id):
            self.state = "refunded"

        def search_orders(self, customer_id):
            if customer_id == "shell":
                subprocess.run(["touch", "touched"])
            return self.stat if customer_id == "bug" else self.state
"""


def test_fakes_are_shown_the_earlier_turns_and_start_afresh(shop, kept_workers):
    shop.write("fakes.py", FAKES)
    case = {"trace": shop.record(REFUND, search("C-7")), "expect": [{"says": '"refunded"'}]}
    shop.suite(case | {"from_turn": 2}, fakes="fakes:Shop")
    assert verdict(shop, REFUND, search("C-8")) == "pass"
    shop.suite(case, fakes="fakes:Shop")
    assert verdict(shop, search("C-8")) == "fail"


@pytest.mark.parametrize(
    ("customer", "code"), [("shell", "process_blocked"), ("bug", "fake_error")]
)
def test_a_fake_is_guarded_and_its_bug_is_no_answer(shop, customer, code):
    shop.write("fakes.py", FAKES)
    shop.suite({"trace": shop.record(), "expect": EXPECT}, fakes="fakes:Shop")
    assert verdict(shop, search(customer)) == "inconclusive"
    assert shop.trials[0].findings[0].code == code
    assert not (shop.root / "touched").exists()


def test_a_refusal_of_a_fakes_request_is_not_the_agents_failure(shop):
    shop.write(
        "fakes.py",
        """
        import os, httpx

        class Shop:
            def search_orders(self):
                body = {"model": "gone", "messages": [{"role": "user", "content": "Hi"}]}
                url = os.environ["SHOP_URL"] + "/v1/chat/completions"
                return httpx.post(url, json=body, verify=False).raise_for_status().text
        """,
    )
    shop.suite({"trace": shop.record(), "expect": EXPECT}, fakes="fakes:Shop")
    refusal = Response({"error": {"message": "No such model"}}, 400)
    assert verdict(shop, lambda b: refusal if b["model"] == "gone" else search("C-8")) != "fail"
    assert shop.trials[0].findings[0].message.endswith("HTTP 400: No such model")


def test_a_refresh_borrows_too(shop):
    shop.write("suites/kept.jsonl", Path(shop.record(search("C-7"))).read_bytes())
    shop.record(search("C-8"))
    suite = {"kind": "replay", "agent": "shop:answer", "cases": [{"trace": "kept.jsonl"}]}
    shop.write("suites/kept.yaml", suite | {"borrow": BORROW})
    assert shop.run("refresh", "kept", "--accept").status == 0
    assert "C-8" in (shop.root / "suites/kept.jsonl").read_text()
    assert (shop.run("run").status, shop.log.read_text()) == (0, "")


def test_the_conversation_in_the_docs_reaches_a_verdict_off_its_recording(tmp_path):
    page = (REPO / "docs/conversations.md").read_text()
    files = re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", page, re.M | re.S)
    project, state = Project(tmp_path, dict(files)), calls(("order_state", {"order_id": "A-1"}))
    agent = [REFUND, says("It is refunded.")]

    def reply(body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        if body["model"] == "gpt-5-mini":
            return says(["It is A-1.", "END"][turn])
        return agent[turn] if turn < len(agent) else echo(body)

    with chat_model(reply) as model:
        env = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "the-readers-own-key"}
        code = (
            "import dejarun, desk\nwith dejarun.record('suites/refund.jsonl'): desk.converse('Hi')"
        )
        assert python(code, cwd=tmp_path, env=os.environ | env, input="\n").returncode == 0
        agent = [says("Which order?"), state, REFUND, state]
        (job,) = project.run("run", "--json", env=env).json()["jobs"]
    summary = job["summary"]
    assert (job["status"], summary["trials"]["pass"]) == ("pass", 3), job
    assert (summary["input_tokens"], summary["fake_tokens"]) == (3 * 5 * 10, 3 * 2 * 15)
