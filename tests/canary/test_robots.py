import base64
import json
import re

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dejarun.canary.robots import MAX_ROBOTS_BYTES, parse_robots
from tests.support import SHARED, needs_shared


def refusal(text, target, agent="ShopAgent/1.0"):
    return parse_robots(text.encode(), agent).refusal(target)


@needs_shared
def test_all_187_public_cases_hold_for_the_file_and_for_the_kept_copy():
    rows = [json.loads(x) for x in (SHARED / "data/robots/cases.jsonl").read_text().splitlines()]
    wrong = []
    for row in rows:
        robots = parse_robots(base64.b64decode(row["robots_b64"]), row["agent"])
        kept = parse_robots(robots.directives.encode(), row["agent"])
        line = robots.refusal(target := httpx.URL(row["url"]).raw_path.decode())
        if (line is None) != row["allowed"] or kept.refusal(target) != line:
            wrong.append(row["id"])
    assert (len(rows), wrong) == (187, [])


@pytest.mark.parametrize(
    ("text", "target", "line"),
    [
        ("# hello\n\nUser-agent: *\nDisallow: /a # why", "/a/b", 4),
        ("User-agent: shopagent\nContent-Signal: ai-input=no\nUser-agent: b\nDisallow: /", "/", 4),
        ("User-agent: Shop\nDisallow: /", "/", None),
        ("User-agent: ShopAgent-News\nDisallow: /", "/", None),
        ("User-agent: ShopAgent/2.0\rDisallow: /", "/", 2),
        ("User-agent: *\nDisallow: /\nUser-agent: ShopAgent", "/", None),
        ("User-agent: *\nDisallow: /", "/robots.txt", None),
        ("User-agent: *\nDisallow: /%7ea", "/~a", 2),
        ("User-agent: *\nDisallow: /a%2fb", "/a/b", None),
        ("User-agent: *\nDisallow: /a%2A", "/a*", 2),
        ("User-agent: *\nDisallow: /*?key=", "/a?key=1", 2),
        ("User-agent: *\nDisallow: /ab*b$", "/ab", None),
        ("User-agent: *\nDisallow: /" + "*a" * 3000 + "b", "/" + "a" * 8000, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_deciding_line(text, target, line):
    found = refusal(text, target)
    assert (found and found.number) == line


def test_a_rule_past_500_kib_counts_and_one_cut_in_half_does_not():
    head = "User-agent: *\n" + "#" * 600_000 + "\nDisallow: /\n"
    text = head + "#" * (MAX_ROBOTS_BYTES - len(head) - 9) + "\nAllow: /public"
    assert refusal(text, "/private").number == 3


def test_delay_and_signals_are_those_of_our_group():
    text = b"""User-agent: other\nCrawl-delay: 99\nContent-Signal: search=no\nDisallow: /
    User-agent: *\nCrawl-delay: soon\nCrawl-delay: 2.5\ncontent-usage: train-ai=n"""
    robots = parse_robots(text, "dejarun")
    assert (robots.crawl_delay, robots.signals) == (2.5, ["Content-Usage: train-ai=n"])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("ab*", max_size=6), st.booleans(), st.text("ab", max_size=6))
def test_matching_agrees_with_a_regular_expression(pattern, anchored, path):
    rule = pattern + "$" * anchored
    expected = re.match(rule.replace("*", ".*"), path)
    assert bool(refusal(f"User-agent: *\nDisallow: /{rule}", f"/{path}")) == bool(expected)
