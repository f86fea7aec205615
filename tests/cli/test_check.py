import re

import pytest

from tests.support.cli import Project

HEADER = (
    '{"type":"header","format":1,"id":"a1","agent":"answer","started":"2026-01-05T09:30:00Z"}\n'
)
INPUT = '{"type":"input","agent":"answer","arguments":{}}\n'
WHOLE = HEADER + INPUT + '{"type":"end","status":"ok","calls":0}\n'
AGENT = "import dejarun\n@dejarun.agent()\ndef answer(): pass\nNUMBER = 1\n"


def test_a_good_deployment_shows_when_each_job_runs(tmp_path):
    suite = "kind: replay\nagent: shop:answer\ncases: [{trace: '*.jsonl'}]\n"
    files = {
        "config.yaml": "timezone: Asia/Tokyo",
        "shop.py": AGENT,
        "suites/a.jsonl": WHOLE,
        "suites/b.jsonl": WHOLE,
        "suites/manual.yaml": suite,
        "suites/mondays.yaml": f"{suite}schedule: 30 9 * * 1",
        "canaries/.keep": "",
    }
    ran = Project(tmp_path, files).run("check")
    assert (ran.status, ran.err) == (0, "")
    assert re.search(r"manual +replay +2 +on request\n", ran.out)
    assert re.search(r"mondays +replay +2 +30 9 \* \* 1 +Mon [\d-]+ 09:30:00 JST\n", ran.out)
    assert not (tmp_path / ".dejarun").exists()


def test_every_problem_is_listed_at_once(tmp_path):
    suite = """
        kind: replay
        agent: shop:anwser
        setup: nowhere.testing:deps
        schedule: 0 25 * * *
        clock: real
        clock: real
        cases:
          - trace: gone/*.jsonl
            max_miss: 1
          - trace: corrupt.jsonl
          - trace: torn.jsonl
          - trace: good.jsonl
            expect:
              - check: broken:check
              - check: leaves:check
              - check: shop:NUMBER
          - trace: .
    """
    files = {
        "config.yaml": "suite: suites",
        "shop.py": AGENT,
        "broken.py": "import os\nos.environ['NEEDED']",
        "leaves.py": "import sys\nsys.exit(1)",
        "suites/s.yaml": suite,
        "suites/t.yaml": "kind: eval\ncases:\n\t- trace: good.jsonl\n\t  turn: 1\nagent: shop:gone",
        "suites/good.jsonl": WHOLE,
        "suites/corrupt.jsonl": f"{HEADER}oops\n{INPUT}",
        "suites/torn.jsonl": HEADER + INPUT,
        "canaries/c.yaml": "cases:\n- {name: a, tool: 'shop:stock'}",
    }
    ran = Project(tmp_path, files).run("check")
    expected = [
        ("canaries/c.yaml:2", 'shop has no "stock"'),
        ("config.yaml:1", 'Did you mean "suites"?'),
        ("suites/s.yaml:2", 'Did you mean "answer"?'),
        ("suites/s.yaml:3", 'no module "nowhere"'),
        ("suites/s.yaml:4", "bad hour"),
        ("suites/s.yaml:6", "repeated"),
        ("suites/s.yaml:8", 'no trace matches "gone/*.jsonl"'),
        ("suites/s.yaml:9", 'Did you mean "max_misses"?'),
        ("suites/s.yaml:10", "suites/corrupt.jsonl:2: "),
        ("suites/s.yaml:11", "not whole"),
        ("suites/s.yaml:14", "broken.py:2"),
        ("suites/s.yaml:15", "sys.exit(1)"),
        ("suites/s.yaml:16", "not a function"),
        ("suites/s.yaml:17", "is a folder"),
        ("suites/t.yaml:3", "no tab here. Lines that start with one: 3, 4"),
        ("suites/t.yaml:4", 'Did you mean "turns"?'),
        ("suites/t.yaml:5", 'shop has no "gone"'),
    ]
    lines = [line for line in ran.err.splitlines() if not line.startswith("warning")]
    assert ran.status == 2
    assert [line.split(": ")[0] for line in lines] == [place for place, _ in expected]
    for line, (_, says) in zip(lines, expected, strict=True):
        assert says in line
    assert "17 problems" in ran.out


def test_what_will_not_run_is_a_warning(tmp_path):
    files = {
        "config.yaml": "alerts:\n- {type: slack, url: '${GONE}'}",
        "shop.py": AGENT,
        "traces/a.jsonl": WHOLE,
        "suites/blocked.yaml": "kind: replay\nagent: ${GONE}\ncases: [{trace: '${GONE}'}]",
        "suites/empty.yaml": "kind: replay\nagent: shop:answer",
        "suites/risky.yaml": "kind: replay\nagent: shop:answer\ncases: [{trace: ../traces/*}]",
        "canaries/c.yaml": "cases: [{name: a, url: 'http://127.0.0.1/'}]",
    }
    ran = Project(tmp_path, files).run("check")
    assert ran.status == 0
    for warning in (
        "config.yaml:2: the variable GONE is not set.* sent nothing",
        'suites/blocked.yaml:2: the variable GONE is not set.* "blocked" will not run',
        "suites/empty.yaml:1: .* no cases",
        "suites/risky.yaml:3: .* production traces",
        "canaries/c.yaml:1: .* dejarun canary record",
    ):
        assert re.search(f"^warning: {warning}", ran.err, re.MULTILINE)


def test_imports_get_the_suites_variables_and_do_not_show_them(tmp_path):
    files = {
        "shop.py": "import os\nraise ValueError('refused ' + os.environ['SHOP'])",
        "suites/s.yaml": "kind: eval\nagent: shop:answer\nenv: {SHOP: '${SHOP_KEY}'}",
    }
    ran = Project(tmp_path, files).run("check", env={"SHOP_KEY": "hunter2hunter2"})
    assert (ran.status, "ValueError: refused" in ran.err) == (2, True)
    assert "hunter2" not in ran.text


@pytest.mark.parametrize(
    ("head", "lines"),
    [
        ("kind: replay\nagnet: shop:answer", [2, 4]),
        ("kind: replay\nagent: shop.py", [2, 4]),
        ("kind: Replay\nagent: shop:anwser\nschedule: 61 * * * *\nzebra: 1", [1, 2, 3, 4, 6]),
        ("agent: shop:anwser\nrepeat: 2", [1, 1, 4]),
        ("kind: eval\nagent: shop:anwser\non_miss: live\nschedule: soon", [2, 3, 4, 6]),
        ("kind: eval\nagent: shop:answer\non_miss: live\nmax_misses: many", [4, 6]),
        ("kind: eval\nagent: shop:answer\non_miss: live\nmax_miss: 1", [4, 6]),
        ("kind: eval\nagent: shop:anwser\non_miss: live|  expect:\n  - judge: kind", [2, 3, 5, 7]),
        ("kind: replay\nagent: shop:answer|  mode: loose", [4, 5]),
        ("kind: replay\nagent: shop:answer|- oops\n- name: a\n- trace: gone/too", [4, 5, 6, 7]),
        ("kind: eval\nagent: shop.py|  expect:\n  - calls: {args: {}}", [2, 4, 6]),
    ],
)
def test_no_problem_hides_another_or_makes_one_up(tmp_path, head, lines):
    suite, _, case = head.partition("|")
    files = {"shop.py": AGENT, "suites/s.yaml": f"{suite}\ncases:\n- trace: gone/*\n{case}"}
    ran = Project(tmp_path, files).run("check")
    assert [int(line) for line in re.findall(r"(?m)^suites/s.yaml:(\d+)", ran.err)] == lines
    assert (ran.status, "no trace matches" in ran.err) == (2, True)


def test_an_import_is_skipped_only_for_the_suites_own_env_and_that_is_said(tmp_path):
    suite = "kind: replay\nagent: shop:anwser\nenv: {A: '${A}'}\nschedule: ${GONE}"
    project = Project(tmp_path, {"shop.py": AGENT, "suites/s.yaml": suite})
    assert 'warning: suites/s.yaml:3: the code of "s" was not imported' in project.run("check").err
    assert 'Did you mean "answer"?' in project.run("check", env={"A": "1"}).err


@pytest.mark.parametrize("url", ["http://127.0.0.1/", "${GONE}"])
@pytest.mark.parametrize("baseline", ["<<<<<<< HEAD", '{"format": 2}'])
def test_a_baseline_that_cannot_be_read_is_a_problem(tmp_path, url, baseline):
    files = {
        "canaries/c.yaml": {"cases": [{"name": "a", "url": url}]},
        "canaries/baselines/c/a.json": baseline,
    }
    ran = Project(tmp_path, files).run("check")
    assert (ran.status, "1 problem" in ran.out, "a.json" in ran.err) == (2, True, True)
