import json
import random
from functools import partial
from pathlib import Path

import msgspec
import pytest

from benchmarks import drift_simulation as simulation
from dejarun.drift.detector import DriftState
from dejarun.drift.watch import CaseTrials, Run, WatchState, watch

SAMPLE = Path(__file__).parents[1] / "fixtures" / "drift-state-1.json"


def night(**hits):
    """Twenty cases that pass three trials of three, but for those named."""
    return {case: (hits.get(case, 3), 3) for case in "abcdefghijklmnopqrst"}


MONTH = [night()] * 28
BROKEN = night(a=0)
SLIPPED = night(**dict.fromkeys("abcdefgh", 2))
NO_VERDICT = dict.fromkeys(night(), (0, 0))


def trials(counts, times=1):
    return {
        case: CaseTrials(case, case, hits * times, n * times, n * times)
        for case, (hits, n) in counts.items()
    }


class Nights:
    """An eval's history. Its state passes through JSON between runs, as it does in the store."""

    def __init__(self, nights=MONTH, runs_per_year=365):
        self.runs, self.state, self.per_year = [], WatchState(), runs_per_year
        self.retried = []
        self.story(nights)

    def run(self, counts, fresh=None):
        """`fresh` is what fresh trials give. Without it there is no budget for any."""

        def retry(names):
            self.retried.append(names)
            return trials({name: fresh[name] for name in names}, 3) if fresh else {}

        self.runs.append(Run(len(self.runs) + 1, trials(counts)))
        self.detector = watch(self.runs, self.per_year, self.state, retry)["pass_rate"]
        self.state = msgspec.json.decode(msgspec.json.encode(self.state), type=WatchState)
        self.verdicts = self.detector.verdicts()
        letters = {"suspect": "?", "confirmed": "!", "recovered": "r"}
        return letters[self.verdicts[0].status] if self.verdicts else "."

    def story(self, nights):
        """A letter for each night."""
        return "".join(map(self.run, nights))


def story(nights):
    return Nights().story(nights)


def last(nights):
    return Nights(MONTH + nights).verdicts


@pytest.mark.parametrize(
    ("nights", "expected"),
    [
        pytest.param([night(a=2), night()], "..", id="one failed trial"),
        pytest.param([BROKEN] * 100, "?" + "!" * 99, id="a lasting drop is not absorbed"),
        pytest.param([BROKEN] * 2 + [night()] * 6, "?!!!!!r.", id="repair"),
        pytest.param([SLIPPED] * 2 + [night()] * 6, "?!!!!!r.", id="repair of a suite"),
        pytest.param([BROKEN] * 2 + [night(), BROKEN] * 20, "?" + "!" * 41, id="no flapping"),
        pytest.param(
            [BROKEN, NO_VERDICT, BROKEN] + [NO_VERDICT] * 70, "??" + "!" * 71, id="outage"
        ),
        pytest.param([BROKEN, BROKEN, {}, BROKEN], "?!!!", id="a run that did not start"),
        pytest.param([BROKEN] * 2 + [{"b": (3, 3)}] * 2, "?!r.", id="the case is removed"),
        pytest.param([{**night(), "new": (0, 3)}] * 9, "." * 9, id="a case that never passed"),
        pytest.param(
            [BROKEN] * 9 + [night()] * 3 + [BROKEN] * 2, "?" + "!" * 9 + "r.?!", id="relapse"
        ),
    ],
)
def test_stories(nights, expected):
    assert story(nights) == expected


def test_one_bad_night_is_never_confirmed():
    assert "!" not in story([SLIPPED] + [night()] * 10)
    assert story([BROKEN, night(), night()]) == "?.."


def test_a_drop_names_its_cases_rates_and_start():
    (one,) = last([BROKEN, BROKEN])
    assert (one.cases, one.whole_suite, one.overall) == (("a",), False, (1, 0))
    assert (one.since, one.p) == (29, pytest.approx(6 / (87 * 86 * 85)))
    (many,) = last([SLIPPED, SLIPPED])
    assert (many.cases, many.whole_suite, many.since) == (tuple("abcdefgh"), True, 29)
    assert many.overall[1] == pytest.approx(52 / 60)


def test_an_open_drop_does_not_hide_the_next():
    assert [each.cases for each in last([BROKEN] * 9 + [night(a=0, b=0)] * 2)] == [("a",), ("b",)]


def test_a_case_that_fell_with_another_is_the_same_change_however_late_it_shows():
    history = Nights()
    history.story([night(a=0, b=1)] * 2)
    assert [each.cases for each in history.verdicts] == [("a",)]
    history.story([night(a=0, b=1)] * 6)
    assert [each.cases for each in history.verdicts] == [("a", "b")]


def test_a_suite_that_is_down_and_then_collapses_is_a_new_change():
    dead = dict.fromkeys(night(), (0, 3))
    assert [each.since for each in last([SLIPPED] * 12)] == [29]
    assert [each.since for each in last([SLIPPED] * 3 + [dead] * 9)] == [29, 32]


def test_an_open_drop_outlasts_the_history_of_its_runs():
    history = Nights(MONTH + [BROKEN] * 2)
    (drop,) = watch([Run(99, {})], 365, history.state, lambda names: {})["pass_rate"].verdicts()
    assert (drop.status, drop.cases, drop.runs) == ("confirmed", ("a",), ())


def test_a_case_that_stays_broken_outlasts_the_recovery_of_the_suite():
    (drop,) = last([{**SLIPPED, "a": (0, 3)}] * 6 + [BROKEN] * 20)
    assert (drop.status, drop.cases) == ("confirmed", ("a",))


@pytest.mark.parametrize(("low", "doubted"), [(BROKEN, {"a"}), (SLIPPED, set(night()))])
def test_fresh_trials_of_the_cases_in_doubt_decide_on_the_same_night(low, doubted):
    assert Nights().run(low, fresh=night()) == "."
    history = Nights()
    assert history.run(low, fresh=low) == "!"
    assert history.story([low] * 3) == "!!!"
    assert history.retried == [doubted]  # and none for a drop that is open


def test_a_drop_of_one_night_ends_three_nights_later():
    history = Nights()
    assert history.run(BROKEN, fresh=BROKEN) + history.story([night()] * 4) == "!!!r."


def test_fresh_trials_leave_a_small_fall_to_the_next_run():
    small, history = night(**dict.fromkeys("abcdefg", 2)), Nights()
    assert [history.run(small, fresh=small) for _ in range(2)] == ["?", "!"]


def test_a_slide_is_measured_from_the_first_level():
    def at(rate):
        return dict.fromkeys("abcde", (round(30 * rate), 30))

    history = Nights([at(0.9)] * 28)
    told = history.story(at(0.9 - 0.2 * n / 365) for n in range(250))
    assert told.rstrip("!").strip(".") == "?"
    (slide,) = history.verdicts
    assert (slide.is_slide, slide.overall[0]) == (True, pytest.approx(0.9))
    assert history.story([at(0.9)] * 40).lstrip("!").rstrip(".") == "r"


def test_history_is_too_short_only_until_a_result_could_be_significant():
    def too_short(nights, runs_per_year=365):
        return Nights(nights, runs_per_year).detector.too_short

    assert [too_short([night()] * n) for n in (1, 2)] == [True, False]
    # Nine trials against six give 1/5005, the first chance under 0.5 / (365 * 4).
    assert [too_short([{"a": (3, 3)}] * n) for n in (4, 5)] == [True, False]
    assert too_short([{"a": (3, 3)}] * 5, runs_per_year=8760)


def test_state_of_the_first_format_keeps_its_drop():
    history = Nights([night()] * 30)
    history.state.signals["pass_rate"] = msgspec.convert(json.loads(SAMPLE.read_text()), DriftState)
    assert history.run(BROKEN) == "!"


def test_a_short_simulation_catches_most_drops_on_the_first_night():
    new_suite = partial(simulation.Suite, random.Random(1), [["text", "call search"]] * 40)
    assert simulation.delay(new_suite, 10, "-20 points")["-20 points"] == 1
    quiet = simulation.quiet_years(new_suite, 1, noise=0)
    assert quiet["false alarms a year"] == 0
    assert 0 < quiet["extra trials"] <= 0.25
