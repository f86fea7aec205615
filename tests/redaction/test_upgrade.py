"""Traces that earlier releases recorded pass as they did."""

import shutil

import pytest

import dejarun
from tests.support import REPO, everyday_agent
from tests.support.cli import Project
from tests.support.runs import diverges, replayed

SAMPLES = ["trace-1-everyday", "trace-2-everyday", "trace-2-everyday-personal"]
JAR = {"sessionid": "a8F3kLm92Wd1Qx7"}


@pytest.fixture(params=SAMPLES)
def old(request, path):
    shutil.copy(REPO / f"tests/fixtures/{request.param}.jsonl", path)
    return path


def test_the_agent_is_given_what_it_always_was(old):
    before = old.read_bytes()
    for answer in (
        replayed(old, everyday_agent.answer),
        replayed(old, lambda _: everyday_agent.answer(JAR)),
    ):
        assert answer[0].startswith("ETH for Pay with")
        assert "glrt-Pw3Jc8Vy1Ne6Ug0Ax5Zs, Ms VARGA" in answer[2]
        assert answer[3] == "known"
    assert old.read_bytes() == before


def test_a_change_in_what_only_todays_rules_hide_still_diverges(old):
    with diverges(old, "input_changed"):
        everyday_agent.answer({"sessionid": "b9G4mNp03Xe2Qx7"})


@pytest.mark.parametrize(("verb", "cause"), [("Pay", "code"), ("Do not pay", "prompt")])
def test_a_prompts_hash_still_tells_whether_it_changed(old, verb, cause):
    prompt = everyday_agent.PROMPT.replace("Pay", verb)
    changed = dejarun.agent(name="everyday", prompt=prompt)(lambda cookie_jar: [])
    with pytest.raises(dejarun.Divergence, match=f"cause: {cause}"):
        replayed(old, changed)


def test_a_suite_may_name_what_the_trace_holds(tmp_path):
    expect = [
        {"says": {"regex": "Ms VARGA"}},
        {"says": "glrt-Pw3Jc8Vy1Ne6Ug0Ax5Zs"},
        {"never_says": "Ms Smith"},
        {"calls": {"tool": "quote", "args": {"token": "ETH"}}},
    ]
    cases = [
        {"trace": str(REPO / f"tests/fixtures/{each}.jsonl"), "expect": expect} for each in SAMPLES
    ]
    suite = {"kind": "replay", "agent": "tests.support.everyday_agent:answer", "cases": cases}
    files = {"config.yaml": {}, "suites/old.yaml": suite | {"env": {"PYTHONPATH": str(REPO)}}}
    ran = Project(tmp_path, files).run("run", "old")
    assert ran.status == 0, ran.text
