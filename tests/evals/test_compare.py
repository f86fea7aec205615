import json
import subprocess

import pytest

from tests.support.http import Response
from tests.support.model import says

YES, NO = says("yes"), says("no")


@pytest.fixture
def compare(shop):
    """On four cases. `answers` gives the reply to a request."""
    traces = {name: shop.record(question=name) for name in "abcd"}
    cases = [
        {"name": n, "trace": trace, "expect": [{"says": "yes"}]} for n, trace in traces.items()
    ]
    shop.suite(*cases, concurrency=2, prices={"input": 1, "output": 2})

    def run(answers, *arguments):
        shop.script(answers)
        return shop.run("compare", "live", "--seed", 1, *arguments)

    return run


def by_model(**replies):
    return lambda body: replies[body["model"]]


@pytest.mark.parametrize(
    ("a", "b", "verdict", "status"),
    [(YES, NO, "worse", 1), (NO, YES, "better", 0), (YES, YES, "no_worse", 0)],
)
def test_it_stops_at_a_verdict_and_leaves_no_history(shop, compare, a, b, verdict, status):
    ran = compare(by_model(m=a, new=b), "--b", "model=new", "--margin", 20, "--json")
    result = ran.json()
    assert (result["verdict"], ran.status) == (verdict, status)
    assert result["pairs"] < 40
    assert "sides_alike" not in [each["code"] for each in result["findings"]]
    low, high = result["interval"]
    assert low <= result["difference"] <= high
    assert result["b"]["cost"] == pytest.approx(sum(result["b"]["trials"].values()) * 20e-6)
    with shop.runner() as runner:
        assert not runner.store.history("live", ad_hoc=True)
        assert not runner.store.open_incidents()


def test_it_names_the_broken_case_and_a_command_that_shows_the_pair(shop, compare):
    def answers(body):
        system, question = (message["content"] for message in body["messages"])
        return NO if (system, question) == ("Refuse c.", "c") else YES

    side = "--b", "env.SHOP_PROMPT=Refuse c."
    result = compare(answers, *side, "--json").json()
    (broke,) = result["broke"]
    assert (result["verdict"], broke["case"], result["fixed"]) == ("worse", "c", [])
    assert "Refuse c." in shop.run(*broke["command"].split()[1:]).out
    assert "### B broke 1 case" in compare(answers, *side, "--markdown").out
    assert "The claim covers only 4 cases" in compare(answers, *side).out


def test_too_few_trials_are_undecided_with_an_estimate(compare):
    ran = compare(YES, "--b", "model=new", "--max-trials", 8, "--json")
    assert (ran.status, ran.json()["verdict"], ran.json()["trials"]) == (3, "undecided", 8)
    assert ran.json()["more_trials"] > 50


def test_a_side_with_no_verdict_is_not_helped_by_that(compare):
    ran = compare(by_model(m=NO, new=Response({}, 404)), "--b", "model=new", "--json")
    result = ran.json()
    assert (ran.status, result["pairs"], result["one_sided"]) == (3, 0, 20)
    assert result["b"]["without_verdict"][0]["code"] == "provider_error"


def test_two_sides_that_fail_everything_are_undecided(compare):
    result = compare(NO, "--b", "model=new", "--margin", 40, "--json").json()
    assert (result["verdict"], result["more_trials"]) == ("undecided", None)
    assert result["trials"] < 40 and "no_verdict" in [each["code"] for each in result["findings"]]


GUARDED = """
    import os, httpx, dejarun
    client = httpx.Client(base_url=os.environ["SHOP_URL"], verify=False)

    @dejarun.agent
    def answer(text):
        for model, content in (("guard:1b", "screen"), ("big", text * 9)):
            body = {"model": model, "messages": [{"role": "user", "content": content}]}
            if model == "big":
                body["messages"].insert(0, {"role": "system", "content": os.getenv("TONE", "")})
            reply = client.post("/v1/chat/completions", json=body).json()
        return reply["choices"][0]["message"]["content"]
"""


@pytest.fixture
def guarded(shop):
    """Compares an agent that asks a small model first, and its main one second."""
    shop.write("guarded.py", GUARDED)
    shop.script(YES)
    shop.python("import guarded as g; g.answer('hi')")
    case = {"trace": shop.traces.list()[0].location, "expect": [{"says": "yes"}]}
    shop.suite(case, agent="guarded:answer")
    shop.model.requests.clear()
    return lambda *sides: shop.run("compare", "live", *sides, "--max-trials", 2, "--json")


@pytest.mark.parametrize(
    ("given", "asked", "left"),
    [("new:8b", {"guard:1b", "new:8b"}, "guard:1b"), ("guard:1b:new", {"new", "big"}, "big")],
)
def test_one_model_is_replaced_and_the_others_are_named(shop, guarded, given, asked, left):
    ran = guarded("--a", f"model={given}", "--b", f"model={given}")
    assert {request.json["model"] for request in shop.model.requests} == asked
    said = {each["code"]: each["message"] for each in ran.json()["findings"]}
    assert f"and not {left}" in said["model_not_replaced"]
    assert "sides_alike" in said


@pytest.mark.parametrize(
    ("side", "alike"), [("model=new", False), ("env.TONE=kind", False), ("model=big", True)]
)
def test_sides_that_differ_only_in_a_later_request_are_not_alike(guarded, side, alike):
    codes = [each["code"] for each in guarded("--b", side).json()["findings"]]
    assert ("sides_alike" in codes) == alike


def test_a_model_that_the_traces_lack_is_not_replaced_with_the_main_one(shop, guarded):
    shop.write("guarded.py", GUARDED.replace("guard:1b", "guard:2b"))
    ran = guarded("--b", "model=new")
    assert (ran.status, "would replace big and guard:2b" in ran.err) == (2, True), ran.text
    shop.model.requests.clear()
    assert guarded("--b", "model=big:new").json()["pairs"] == 1
    assert {request.json["model"] for request in shop.model.requests} == {"guard:2b", "big", "new"}


def commit(shop):
    for command in (
        "init -q",
        "add *.py",
        "-c user.name=t -c user.email=t@example.com commit -qm a",
    ):
        subprocess.run(["git", *command.split()], cwd=shop.root, check=True)


def test_a_side_can_be_another_commit(shop, compare):
    commit(shop)
    shop.write("shop.py", (shop.root / "shop.py").read_text().replace('"Help."', '"Refuse."'))
    ran = compare(lambda body: NO if "Refuse." in json.dumps(body) else YES, "--b", "git=HEAD")
    assert (ran.status, ran.out.split()[0]) == (0, "better")


@pytest.mark.parametrize(("today", "status"), [("True", 2), ("False  # never met", 3)])
def test_two_commits_are_not_judged_by_different_checks(shop, compare, today, status):
    shop.write("rules.py", "def ok(seen): return False")
    shop.suite({"trace": shop.traces.list()[0].location, "expect": [{"check": "rules:ok"}]})
    commit(shop)
    shop.write("rules.py", f"def ok(seen): return {today}")
    ran = compare(YES, "--a", "git=HEAD", "--b", "env.X=1", "--max-trials", 2)
    assert (ran.status, "rules:ok differs" in ran.err) == (status, status == 2), ran.text


@pytest.mark.parametrize(
    ("file", "today", "status"),
    [
        ("helper.py", "def fits(said): return True", 2),
        ("word.py", "WORD = 'yes'", 2),
        ("word.py", "WORD, UNUSED = 'certainly', 1", 3),
    ],
)
def test_nor_by_checks_that_call_something_different(shop, compare, file, today, status):
    shop.write("word.py", "WORD = 'certainly'")
    shop.write("helper.py", "import word\ndef fits(said): return word.WORD in said")
    shop.write("rules.py", "def ok(seen): return __import__('helper').fits(seen.said)")
    shop.suite({"trace": shop.traces.list()[0].location, "expect": [{"check": "rules:ok"}]})
    commit(shop)
    shop.write(file, today)
    ran = compare(YES, "--a", "git=HEAD", "--b", "env.X=1", "--max-trials", 40)
    assert (ran.status, "rules:ok differs" in ran.err) == (status, status == 2), ran.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--b", "gpt-5"], "Write model=NAME, prompt=FILE, env.NAME=VALUE,"),
        (["--b", "model=a,model=b"], "given twice"),
        (["--b", "model=a", "--margin", "0.05"], "points or a share"),
        (["--b", "git=main"], "repository"),
    ],
)
def test_a_bad_side_or_margin_gets_a_remedy(compare, arguments, words):
    ran = compare(YES, *arguments)
    assert (ran.status, words in ran.err) == (2, True), ran.text
