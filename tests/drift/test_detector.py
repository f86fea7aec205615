import json
from pathlib import Path

import pytest

from benchmarks import drift_simulation as simulation
from dejarun.drift import RunCounts, assess
from dejarun.errors import ConfigError

SAMPLE = Path(__file__).parents[1] / "fixtures" / "drift-state-1.json"


def night(**hits):
    """Twenty cases that pass three trials of three, but for those named."""
    return {case: (hits.get(case, 3), 3) for case in "abcdefghijklmnopqrst"}


MONTH = [night()] * 28
BROKEN = night(a=0)
SLIPPED = night(**dict.fromkeys("abcdefgh", 2))
NO_VERDICT = dict.fromkeys(night(), (0, 0))


def verdicts(nights, runs_per_year=365, **options):
    runs, state, found = [], None, []
    for counts in nights:
        runs.append(RunCounts(len(runs) + 1, counts))
        found.append(assess(runs, runs_per_year, state, **options))
        state = json.loads(json.dumps(found[-1].state))
    return found


def story(nights):
    """A letter for each night after a clean month."""
    letters = {"steady": ".", "suspect": "?", "confirmed": "!", "recovered": "r"}
    return "".join(letters[verdict.status] for verdict in verdicts(MONTH + nights)[len(MONTH) :])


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
    one = verdicts([*MONTH, BROKEN, BROKEN])[-1]
    assert (one.cases, one.whole_suite, one.before, one.after) == (("a",), False, 1, 0)
    assert (one.since, one.p) == (29, pytest.approx(6 / (87 * 86 * 85)))
    many = verdicts([*MONTH, SLIPPED, SLIPPED])[-1]
    assert (many.cases, many.whole_suite, many.since) == (tuple("abcdefgh"), True, 29)
    assert many.after == pytest.approx(52 / 60)


def test_an_open_drop_does_not_hide_the_next():
    assert verdicts([*MONTH, *[BROKEN] * 9, *[night(a=0, b=0)] * 2])[-1].cases == ("a", "b")


def test_a_case_that_stays_broken_outlasts_the_recovery_of_the_suite():
    last = verdicts([*MONTH, *[{**SLIPPED, "a": (0, 3)}] * 6, *[BROKEN] * 20])[-1]
    assert (last.status, last.cases) == ("confirmed", ("a",))


def test_a_rise_is_found_in_the_same_way():
    nights = [{"a": (0, 3)}] * 28 + [{"a": (3, 3)}] * 2
    rise = verdicts(nights, rising=True)[-1]
    assert (rise.status, rise.before, rise.after) == ("confirmed", 0, 1)
    assert verdicts(nights)[-1].status == "steady"


def test_history_is_too_short_only_until_a_result_could_be_significant():
    assert [each.too_short for each in verdicts([night()] * 2)] == [True, False]
    # Nine trials against six give 1/5005, the first chance under 0.5 / (365 * 4).
    assert [each.too_short for each in verdicts([{"a": (3, 3)}] * 5)] == [True] * 4 + [False]
    assert verdicts([{"a": (3, 3)}] * 5, runs_per_year=8760)[-1].too_short


def test_stored_state_is_read_and_a_newer_one_refused():
    state = json.loads(SAMPLE.read_text())
    assert assess([RunCounts(31, BROKEN)], 365, state).status == "confirmed"
    with pytest.raises(ConfigError, match="format 2"):
        assess([RunCounts(31, BROKEN)], 365, {**state, "format": 2})


def test_a_short_simulation_meets_the_targets():
    figures = simulation.measure(simulation.detector, seed=1, years=2, drops=20)
    assert {name: n for name, n in figures.items() if n > simulation.TARGETS[name]} == {}
