import json
import random
from collections import defaultdict
from itertools import combinations
from statistics import mean

import numpy
import pytest
from scipy import stats

from dejarun.drift import pass_k, wilson
from dejarun.drift.statistics import CaseTable, p_value
from tests.support import SHARED, needs_shared


def random_table(rng):
    now, earlier = rng.randint(1, 24), rng.randint(1, 168)
    return CaseTable(rng.randint(0, now), now, rng.randint(0, earlier), earlier)


def test_one_case_is_fishers_exact_test():
    rng = random.Random(1)
    for _ in range(200):
        a, n, b, m = table = random_table(rng)
        expected = stats.fisher_exact([[a, n - a], [b, m - b]], alternative="less").pvalue
        assert p_value([table]) == pytest.approx(expected, rel=1e-9, abs=1e-27)


def test_a_suite_is_a_sum_of_hypergeometrics():
    rng = random.Random(2)
    for _ in range(20):
        tables = [random_table(rng) for _ in range(rng.randint(2, 30))]
        chances = [1.0]
        for a, n, b, m in tables:
            chances = numpy.convolve(chances, stats.hypergeom.pmf(range(n + 1), n + m, a + b, n))
        expected = chances[: sum(table.hits for table in tables) + 1].sum()
        assert p_value(tables) == pytest.approx(expected, rel=1e-9, abs=1e-27)


@pytest.mark.parametrize(("passes", "n"), [(0, 1), (0, 3), (2, 3), (3, 3), (41, 75), (999, 1000)])
def test_wilson(passes, n):
    expected = stats.binomtest(passes, n).proportion_ci(method="wilson")
    assert wilson(passes, n) == pytest.approx(tuple(expected))


def test_too_few_trials_say_nothing():
    assert wilson(0, 0) == (0, 1)
    assert pass_k([(2, 2)], 3) is None
    assert pass_k([(2, 2), (3, 4)], 3) == 0.25


@needs_shared
@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_pass_k_on_the_airline_rewards_matches_counting_every_subset(k):
    tasks = defaultdict(list)
    with (SHARED / "data/trajectories/tau-airline_gpt-4o.jsonl").open(encoding="utf-8") as lines:
        for run in map(json.loads, lines):
            tasks[run["task_id"]].append(run["reward"] == 1)
    direct = mean(mean(map(all, combinations(trials, k))) for trials in tasks.values())
    assert len(tasks) == 50
    assert pass_k([(sum(t), len(t)) for t in tasks.values()], k) == pytest.approx(direct)
