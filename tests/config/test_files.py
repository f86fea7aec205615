import codecs
import re
from datetime import timedelta

import pytest

from dejarun import config
from dejarun.config.deployment import trace_cases
from dejarun.errors import ConfigError
from tests.support.cli import Project
from tests.support.runs import CAPPED, python

CLEAN = {
    "config.yaml": "timezone: Europe/Paris\ntraces:\n  dir: mes traces/été\n  retention: 7d\n",
    "suites/a.yaml": "kind: replay\nagent: a:b\ncases:\n  - name: café\n    trace: t/*.jsonl\n",
    "suites/b.yaml": "kind: eval\nagent: a:b\ncases:\n  - trace: t\n    expect:\n    - says: où\n",
    "canaries/c.yaml": "schedule: every 5m\ncases:\n  - name: é\n    url: http://127.0.0.1/\n",
}
SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "blank lines with tabs": lambda text: text.replace("\n", "\n\t\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "document markers": lambda text: f"# hello\n---\n{text}---\n".encode(),
}
REPLAY = "kind: replay\nagent: a:b\n"
EVAL = "kind: eval\nagent: a:b\n"


def specs(deployment):
    return deployment.settings, {name: job.spec for name, job in deployment.jobs.items()}


def suite(tmp_path, text):
    return Project(tmp_path, {"suites/s.yaml": text}).load().jobs["s"]


def problems(tmp_path, files):
    with pytest.raises(ConfigError) as refusal:
        Project(tmp_path, files).load()
    return str(refusal.value).split("\n")


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_gives_the_same_specs(tmp_path, form):
    clean = specs(Project(tmp_path, CLEAN).load())
    saved = {name: SAVED[form](text) for name, text in CLEAN.items()}
    assert specs(Project(tmp_path, saved).load()) == clean
    assert clean[1]["a"].cases[0].name == "café"


def test_yml_files_are_read_and_editors_leavings_are_not(tmp_path):
    project = Project(tmp_path, {"suites/a.yml": REPLAY, "suites/B.YAML": REPLAY})
    project.config.rename(tmp_path / "config.yml")
    for junk in ("._a.yml", ".#a.yaml", "a.yaml~", "deeper/a.yaml"):
        project.write(f"suites/{junk}", b"\0")
    assert set(project.load().jobs) == {"a", "B"}


def test_paths_start_from_their_own_file(tmp_path):
    root = tmp_path / "dépôt [1]"
    Project(root, {"canaries/c.yaml": "cases: [{tool: 'a:b', trace: ../suites/t.jsonl}]"})
    deployment = config.load(root / "config.yaml")
    assert deployment.root == root
    assert deployment.settings.state == root / ".dejarun"
    assert deployment.settings.traces.dir == str(root / "traces")
    assert deployment.jobs["c"].spec.cases[0].trace == root / "suites/t.jsonl"
    assert "suites/, so it has no jobs" in deployment.warnings[0]


@pytest.mark.parametrize("written", ["../café/e\u0301.jsonl", "..\\cafe\u0301\\é.jsonl"])
def test_a_path_is_found_in_either_unicode_form_and_with_backslashes(tmp_path, written):
    project = Project(tmp_path, {"canaries/c.yaml": {"cases": [{"tool": "a:b", "trace": written}]}})
    trace = project.write("cafe\u0301/e\u0301.jsonl", "")
    assert project.load().jobs["c"].spec.cases[0].trace == trace


def test_a_traces_url_is_kept(tmp_path):
    project = Project(tmp_path, {"config.yaml": "traces: {dir: 's3://bucket/runs'}"})
    assert project.load().settings.traces.dir == "s3://bucket/runs"


def test_anchors_and_merge_keys(tmp_path):
    job = suite(
        tmp_path,
        f"{REPLAY}x-loose: &loose {{mode: loose, max_misses: 1}}\n"
        "x-other: &other {max_misses: 9, name: n}\n"
        "cases:\n- {max_misses: 2, <<: *loose, trace: a}\n- {<<: [*loose, *other], trace: b}\n",
    )
    found = [(case.name, case.mode, case.max_misses) for case in job.spec.cases]
    assert found == [(None, "loose", 2), ("n", "loose", 1)]


@pytest.mark.parametrize(
    "name", ["no", "404", "1.10", "007", "1e3", "0x1F", "12:30", "2026-01-05", "True", "1_000"]
)
def test_text_stays_as_it_was_written(tmp_path, name):
    text = f"{EVAL}env:\n  {name}: {name}\ncases:\n- name: {name}\n  trace: {name}\n  expect:\n"
    spec = suite(tmp_path, f"{text}  - calls: {name}\n  - never_says: {name}\n").spec
    case = spec.cases[0]
    assert (case.name, case.trace, spec.env) == (name, name, {name: name})
    assert (case.expect[0].calls.tool, case.expect[1].never_says.text) == (name, name)


def test_arguments_keep_their_json_types(tmp_path):
    args = "{a: 7, b: '7', c: -1.5, d: true, e: null, f: 2026-01-05, g: NO, h: 007, 9: [1e3]}"
    job = suite(tmp_path, f"{EVAL}cases: [{{trace: t, stubs: [{{tool: 1, result: {args}}}]}}]")
    result = job.spec.cases[0].stubs[0].result
    expected = {"a": 7, "b": "7", "c": -1.5, "d": True, "e": None, "f": "2026-01-05", "g": "NO"}
    assert repr(result) == repr({**expected, "h": "007", "9": [1000.0]})


@pytest.mark.parametrize(("written", "schedule"), [("", "0 6 * * *"), ("null", None), ("~", None)])
def test_only_null_turns_the_report_off(tmp_path, written, schedule):
    project = Project(tmp_path, {"config.yaml": f"report:\n  schedule: {written}\n"})
    assert project.load().settings.report.schedule == schedule


def test_settings_as_people_write_them(tmp_path):
    spec = suite(tmp_path, f"{REPLAY}dry_run: yes\ntimeout: 1h30m\nenv:\nalert:\ncases:\n").spec
    assert (spec.dry_run, spec.timeout, spec.cases) == (True, timedelta(minutes=90), [])


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        (
            "cases:\n- trace: t\n  max_miss: 1",
            5,
            'unknown key "max_miss". Did you mean "max_misses"?',
        ),
        ("cases:\n- traces: t", 4, 'Did you mean "trace"?'),
        ("cases:\n- trace: t\n  expect:\n  - calls: {tool: a, arg: {}}", 6, 'mean "args"?'),
        ("cases:\n- name: a", 4, '"trace" is missing'),
        ("cases:\n- t.jsonl", 4, 'item 1 of "cases" must be a mapping'),
        ("cases:\n- {trace: t, mode: loose}", 4, 'needs "max_misses"'),
        ("cases:\n- {trace: t, mode: lose}", 4, 'Did you mean "loose"?'),
        ("cases:\n- {name: a, trace: t}\n- {name: a, trace: u}", 5, "line 4 has this name too"),
        ("Dry-Run: true", 3, 'Did you mean "dry_run"?'),
        ("zebra: 1", 3, "Use one of: agent,"),
        ("agent: c:d", 3, 'the key "agent" is repeated (first on line 2)'),
        ("cases:\n\t- trace: t", 4, "no tab"),
        ("cases:\n\xa0\xa0- trace: t", 4, "no-break"),
        ("clock:\xa0real\ndry_run: true", 3, "no-break"),
        ("```", 3, "Markdown fence"),
        ("env: {A: \u201cb\u201d}", 3, "curly quotes"),
        ("schedule: 61 * * * *", 3, "bad minute"),
        ("schedule: */5 * * * *", 3, "Put quotes"),
        ("schedule: @daily", 3, "Put quotes"),
        ("env: {A: ${B}}", 3, 'put quotes around "${NAME}"'),
        ("env: {A: '${B:?}'}", 3, "${NAME:-default}"),
        ("timeout: 30", 3, "a number and a unit"),
        ("concurrency: 0", 3, "at least 1"),
        ("concurrency: many", 3, "a whole number"),
        ("concurrency: true", 3, "a whole number"),
        ("dry_run: maybe", 3, "true or false"),
        ("setup: shop/testing.py", 3, "module:name"),
        ("setup: 'a:b\ncases: []", 3, "quotes"),
        ("setup: !!python/object/apply:os.getcwd []", 3, "tags are not supported"),
        ("<<<<<<< HEAD\nclock: real\n=======", 3, "merge conflict"),
        ("---\nkind: eval", 3, "second document"),
        ("env: &a {B: *a}", 3, "names no anchor"),
        ("setup: \x1b", 3, "U+001B"),
        ("env: " + "[" * 100_000, 3, "nested over 64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_one_message_with_file_line_and_remedy(tmp_path, text, line, says):
    [problem] = problems(tmp_path, {"suites/s.yaml": f"{REPLAY}{text}\n"})
    assert problem.startswith(f"suites/s.yaml:{line}: ")
    assert says in problem


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("config.yaml", "timezone: Europe/Pari", 'config.yaml:1: "Europe/Pari" is not a time zone'),
        ("config.yaml", "alerts:\n- {type: slak}", 'Did you mean "slack"?'),
        ("config.yaml", "alerts:\n- {type: slack, ulr: x}", 'Did you mean "url"?'),
        ("config.yaml", "redact: {patterns: ['(?=a)']}", "RE2"),
        ("config.yaml", "database: mysql://db", "postgresql://"),
        ("config.yaml", "canaries: suites", "share a folder"),
        ("config.yaml", "suites: config.yaml", "cannot be listed"),
        ("config.yaml", "- a", 'expected "key: value"'),
        ("config.yaml", "#\n# é".encode("cp1252"), "config.yaml:2: this is not UTF-8"),
        ("config.yaml", b"#" * (8 * 2**20 + 1), "over 8 MiB"),
        ("suites/s.yaml", "", 'Add "kind: replay" or "kind: eval"'),
        ("suites/s.yaml", "kind: evals", 'Did you mean "eval"?'),
        ("canaries/s.yaml", REPLAY, "belongs in the suites folder"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_explained(tmp_path, name, content, says):
    [problem] = problems(tmp_path, {name: content})
    assert problem.startswith(f"{name}:")
    assert says in problem


def test_every_problem_in_every_file_is_listed_at_once(tmp_path):
    files = {
        "config.yaml": "suites: jobs\ntimzone: UTC\n",
        "jobs/a.yaml": f"{REPLAY}clock: real\nclock: real\nschedule: soon\ncase: []\n",
        "jobs/b.yaml": "\tkind: eval",
        "canaries/a.yaml": "",
    }
    places = [problem.split(": ")[0] for problem in problems(tmp_path, files)]
    in_a = [f"jobs/a.yaml:{line}" for line in (4, 5, 6)]
    assert places == ["config.yaml:2", *in_a, "jobs/b.yaml:1", "canaries/a.yaml:1"]


@pytest.mark.parametrize(
    ("seed", "step", "levels", "says"),
    [
        ("x", "[{0}, {0}, {0}, {0}, {0}, {0}, {0}, {0}, {0}]", 30, "aliases expanded"),
        ("x" * 2**20, "[{0}, {0}]", 10, "aliases expanded"),
        ("{a: 1}", "{{<<: [{0}, {0}]}}", 40, "aliases expanded"),
        ("x", "[{0}]", 200, "nested over 64"),
    ],
    ids=["values", "characters", "merges", "depth"],
)
def test_an_alias_bomb_is_refused_under_a_memory_cap(tmp_path, seed, step, levels, says):
    lines = [f"x-{n + 1}: &a{n + 1} {step.format(f'*a{n}')}" for n in range(levels)]
    project = Project(tmp_path, {"config.yaml": "\n".join([f"x-0: &a0 {seed}", *lines])})
    ran = python(CAPPED + "from dejarun.cli import main; main(['check'])", cwd=project.root)
    assert ran.returncode == 2
    assert re.search(rf"config.yaml:\d+: .*{says}", ran.stdout + ran.stderr)


def test_cases_are_named_by_their_paths_and_never_alike(tmp_path):
    root = tmp_path / "a [b]"
    for name in ("t/2", "t/1", "t/own", "t/deep/3", "e\u0301 [x]"):
        Project(root).write(f"suites/{name}.jsonl", "")
    traces = ["t/*.jsonl", "t/own.jsonl", "t/own.jsonl", "é [x].jsonl", "t\\deep\\*", "gone/*"]
    cases = [*({"trace": trace} for trace in traces), {"name": "n", "trace": "t/**/3.jsonl"}]
    found = trace_cases(suite(root, {"kind": "replay", "agent": "a:b", "cases": cases}))
    assert [(name, path.exists()) for name, path, _ in found] == [
        ("t/1.jsonl", True),
        ("t/2.jsonl", True),
        ("t/own.jsonl", True),
        ("t/own.jsonl (2)", True),
        ("é [x].jsonl", True),
        ("t/deep/3.jsonl", True),
        ("gone/*", False),
        ("n/t/deep/3.jsonl", True),
    ]
