import pytest

import dejarun
from tests.support.runs import recorded, replayed


def define(signature="(city: str, days: int = 1)", body="return 1", **options):
    namespace = {"__name__": "weather"}
    exec(f"def forecast{signature}: {body}", namespace)
    return dejarun.tool(**{"effect": "read"} | options)(namespace["forecast"])


@pytest.mark.parametrize(
    "change",
    [
        {"signature": "(town: str, days: int = 1)"},
        {"signature": "(city: bytes, days: int = 1)"},
        {"signature": "(city: str, days: int = 2)"},
        {"signature": "(city: str, days: int = 1, unit: str = 'C')"},
        {"effect": "write"},
        {"version": 2},
        {"ignore": "days"},
    ],
    ids=str,
)
def test_a_changed_schema_makes_the_trace_stale(path, change):
    recorded(path, define(), "Oslo")
    changed = define(**change)
    with pytest.raises(dejarun.StaleTrace, match="forecast"):
        replayed(path, lambda: changed("Oslo"), mode="loose", max_misses=9, dry_run=True)


def test_a_new_body_or_docstring_or_an_uncalled_tool_does_not(path):
    dejarun.tool(effect="read", name="uncalled")(lambda a: 1)
    recorded(path, define(), "Oslo")
    dejarun.tool(effect="read", name="uncalled")(lambda b: 1)
    changed = define(body="'The weather.'; return 2")
    assert replayed(path, lambda: changed("Oslo")) == 1


def test_a_tool_defined_during_the_replay_is_checked_even_if_the_error_is_swallowed(path):
    recorded(path, define(), "Oslo")
    at_the_end, at_the_call = (pytest.raises(dejarun.StaleTrace) for _ in range(2))
    with at_the_end, dejarun.replay(path), at_the_call:
        define(version=2)("Oslo")
