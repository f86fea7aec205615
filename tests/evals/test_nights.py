"""A direct eval over many nights: which of them alert, and what the alerts say."""

import json
from datetime import UTC, datetime, timedelta
from itertools import cycle

import pytest

from tests.support.http import Response, serve
from tests.support.model import calls, completion, says

NAMES = "abcdefgh"
RIGHT = calls(("search_orders", {"customer_id": "C-7"}))
WRONG = calls(("search_orders", {"customer_id": "C-8"}))
GOODBYE = says("Goodbye.")
REFUSED = Response({"error": {"message": "Incorrect API key provided"}}, 401)
NO_FRESH_TRIALS = {"tokens": 8 * 3 * 15}


class Nights:
    """Eight cases that have passed on each night from 1 to 5 March."""

    def __init__(self, shop):
        self.shop, self.now = shop, datetime(2027, 2, 28, tzinfo=UTC)
        expect = [{"calls": {"tool": "search_orders", "args": {"customer_id": "C-7"}}}]
        self.cases = {
            name: {"name": name, "trace": shop.record(RIGHT, question=name), "expect": expect}
            for name in NAMES
        }
        for _ in range(5):
            self.run()

    def run(self, names="", answer=WRONG, without="", **keys):
        """Gives `answer` to the named cases. Returns how often the open drift alert has fired."""
        cases = [case for name, case in self.cases.items() if name not in without]
        suite = {"kind": "eval", "provider": {"url": f"{self.shop.model.url}/v1"}, "cases": cases}
        self.shop.write("suites/live.yaml", suite | {"concurrency": 1} | keys)
        given = answer if callable(answer) else lambda: answer
        self.shop.script(lambda body: given() if body["messages"][1]["content"] in names else RIGHT)
        self.now += timedelta(days=1)
        with self.shop.runner(clock=lambda: self.now) as runner:
            self.result = runner.run("live")
            self.alerts = {each.topic: each for each in runner.store.open_incidents()}
        self.drift = [each for each in self.result.findings if each.is_drift]
        return self.alerts["drift"].revision if "drift" in self.alerts else 0

    def accept(self, *options):
        assert self.shop.run("alerts", "accept", "live", *options).status == 0

    def fallen(self):
        return [[rate.case for rate in each.rates] for each in self.drift]


@pytest.fixture
def nights(shop):
    return Nights(shop)


def test_one_change_alerts_once_and_stays_acknowledged(shop, nights):
    assert nights.run(NAMES, GOODBYE) == 1
    assert shop.run("alerts", "ack", "live").status == 0
    assert [nights.run(NAMES, GOODBYE) for _ in range(2)] == [1, 1]
    assert [each.code for each in nights.drift] == ["drift_confirmed", "behaviour_changed"]
    assert nights.alerts["drift"].acked


def test_a_refused_run_is_none_of_a_drops_runs(nights):
    nights.run("a"), nights.run(NAMES, REFUSED)
    assert "to 0% in a, in the run of 6 Mar; confirmed 6 Mar" in nights.drift[0].message
    nights.run("a")
    assert "to 0% in a, over the 2 runs since 6 Mar, 0% in the last" in nights.drift[0].message


def test_a_later_change_alerts_and_the_end_of_the_first_does_not(nights):
    renamed = Response(completion(WRONG, "m-2"))
    assert [nights.run("a"), nights.run("ab", renamed)] == [1, 2]
    assert [nights.run("b", renamed) for _ in range(4)] == [2] * 4
    assert (nights.fallen(), nights.drift[0].cause) == ([["b"]], "served_model")
    assert "to 0% in b, over the 5 runs since 7 Mar" in nights.drift[0].message


def test_an_accept_leaves_the_other_cases_their_history(nights):
    nights.run("a"), nights.accept()
    assert (nights.run("ab"), nights.fallen()) == (1, [["b"]])


def test_an_accept_leaves_a_later_change_open(nights):
    nights.run("a"), nights.run("ab"), nights.accept("--change", "6")
    assert (nights.run("ab"), nights.fallen()) == (2, [["b"]])


@pytest.mark.parametrize("accepted", ["a", "acdefgh"])
def test_an_undo_keeps_a_drop_that_was_confirmed_after_the_accept(shop, nights, accepted):
    nights.run(accepted), nights.accept(), nights.run(accepted), nights.run(accepted)
    assert (nights.run(accepted + "b"), nights.fallen()) == (1, [["b"]])
    assert shop.run("alerts", "undo", "live").status == 0
    nights.run(NAMES, REFUSED)
    assert nights.fallen() == [[*accepted], ["b"]]
    assert "confirmed 9 Mar" in nights.drift[1].message

    nights.accept("--change", "6")
    alerts = shop.run("alerts", "list", "--json").json()["alerts"]
    assert [len(each["findings"]) for each in alerts if each["topic"] == "drift"] == [1]


def test_an_undo_does_not_bring_back_a_drop_that_has_ended(shop, nights):
    nights.run("a"), nights.run("ab"), nights.accept("--change", "6")
    assert [nights.run("a") for _ in range(4)][-1] == 0
    assert shop.run("alerts", "undo", "live").status == 0
    nights.run(NAMES, REFUSED)
    assert nights.fallen() == [["a"]]


def shown(shop):
    """The cases of each finding in the open drift alert, and how often that has fired."""
    with shop.runner() as runner:
        alerts = [each for each in runner.store.open_incidents() if each.topic == "drift"]
    return [([[r.case for r in f.rates] for f in one.findings], one.revision) for one in alerts]


def test_an_undo_beside_a_later_drop_alerts_at_once_and_not_again(shop, nights):
    nights.run("a"), nights.accept(), nights.run("ab")
    shop.run("alerts", "undo", "live")
    assert shown(shop) == [([["a"], ["b"]], 2)]
    assert nights.run("ab") == 2


def test_an_alert_that_an_undo_reopens_shows_no_ended_drop_and_can_be_accepted(shop, nights):
    nights.run("a"), nights.run("ab"), nights.accept("--change", "6")
    assert [nights.run("a") for _ in range(4)][-1] == 0
    shop.run("alerts", "undo", "live")
    assert shown(shop) == [([["a"]], 2)]
    nights.accept()
    assert (shown(shop), nights.run("a")) == ([], 0)


def test_a_signal_that_joins_a_later_change_is_not_taken_for_the_undone_one(shop, nights):
    answers = cycle([WRONG, WRONG, WRONG, GOODBYE])
    nights.run("a", GOODBYE), nights.accept()
    for drops in (0, 1, 1, 2):
        nights.run("bcdefgh", answers.__next__, budget=NO_FRESH_TRIALS)
        assert len(nights.drift) == drops
    shop.run("alerts", "undo", "live"), nights.accept("--change", "6")
    assert len(shown(shop)[0][0]) == 2


def test_a_case_that_returns_is_held_to_its_level_before_the_drop(nights):
    assert [nights.run("a") for _ in range(9)] == [1] * 9
    assert [nights.run(without="a"), nights.run("a")] == [0, 1]
    assert "from 100% to 0% in a," in nights.drift[0].message


def test_an_edit_after_a_drop_was_found_is_not_its_cause(shop, nights):
    other = {"url": f"{shop.model.url}/v1", "model": "another"}
    assert nights.run(NAMES, budget=NO_FRESH_TRIALS) == 0
    assert nights.run(NAMES, budget=NO_FRESH_TRIALS, provider=other) == 1
    assert [each.cause for each in nights.drift] == [None]


def test_a_new_case_on_another_model_is_no_change_of_the_served_model(shop, nights, monkeypatch):
    monkeypatch.setenv("SHOP_MODEL", "small")
    nights.cases["i"] = nights.cases["a"] | {"name": "i", "trace": shop.record(RIGHT, question="i")}
    nights.run("a")
    assert [(each.code, each.cause) for each in nights.result.findings] == [
        ("drift_confirmed", None)
    ]


def test_a_drop_in_a_judges_verdicts_says_that_the_judge_may_have_moved(nights):
    verdict = "pass"
    nights.cases["a"]["expect"] = [{"judge": "It looks the order up."}]
    with serve(lambda request: completion(says(json.dumps({"verdict": verdict})))) as server:
        for verdict in ["pass"] * 5 + ["fail"]:  # noqa: B007 (the judge reads it)
            nights.run(judge={"url": server.url, "model": "j"})
    assert "the change may be the judge's" in nights.drift[0].detail


def test_a_listed_case_that_the_provider_keeps_refusing_alerts(nights):
    too_long = Response({"error": {"message": "The context is too long."}}, 400)
    states = []
    for _ in range(4):
        nights.run("a", too_long)
        states.append([each.state for each in nights.alerts.values()])
    assert states[1] == [] and states[3] == ["firing"]
    assert "a: the provider answered with HTTP 400" in nights.alerts["verdict"].findings[0].detail


def test_a_new_failure_does_not_take_the_room_of_a_reference_run_that_changed(shop, nights):
    keys = {"without": NAMES, "seed": {"max_cases": 8, "failed_within": "3650d"}}
    for _ in range(5):
        nights.run(**keys)
    last = nights.result.cases[-1]
    (name,) = (name for name, case in nights.cases.items() if case["trace"] == last.trace)
    assert nights.run(name, GOODBYE, **keys) == 1
    shop.mark(shop.record(WRONG, question="new"), call=2)
    assert nights.run(name, GOODBYE, **keys) == 1
    assert sum(case.reference for case in nights.result.cases) == 7


def test_the_cause_of_a_slide_is_sought_from_the_last_lasting_rise(shop, nights):
    def first_requests():
        with shop.runner() as runner:
            profiles = runner.store.note("live", "eval")["memory"]["cases"].values()
        return {digest for each in profiles for digest in each["first_requests"]}

    nights.run(NAMES), nights.accept(), nights.run(NAMES), nights.run(NAMES)
    before = first_requests()
    for _ in range(6):
        nights.run(provider={"url": f"{shop.model.url}/v1", "model": "better"})
    assert len(first_requests() - before) == len(NAMES)


def test_a_drop_that_an_earlier_release_stored_stays_one_alert(shop, nights):
    nights.run("a")
    with shop.runner() as runner:
        stored = runner.store.note("live", "eval")
        for drop in stored["drift"]["signals"]["pass_rate"]["drops"]:
            del drop["change"], drop["found_in"]
        runner.store.set_note("live", "eval", stored | {"causes": {"pass_rate": [None, "Why."]}})
    assert (nights.run("a"), nights.fallen()) == (1, [["a"]])
