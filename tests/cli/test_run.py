import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from dejarun.canary.cases import safe_name
from dejarun.cli.run import show_job
from dejarun.common.results import CaseResult, EvalSummary, Finding, JobResult, TrialCounts
from tests.support.cli import Project
from tests.support.http import Response, serve

AGENT = """
import os, pathlib, time
import dejarun

@dejarun.tool(effect="read")
def look_up(order: str) -> str:
    return "shipped"

@dejarun.agent()
def answer(order: str) -> str:
    print("agent chatter")
    if os.environ.get("HANG"):
        pathlib.Path(os.environ["HANG"]).touch()
        time.sleep(600)
    return look_up(os.environ.get("ORDER", order))

if __name__ == "__main__":
    for order in "ab":
        with dejarun.record(f"suites/{order}.jsonl"):
            answer(order)
"""
SUITE = "kind: replay\nagent: shop:answer\nconcurrency: 1\ncases: [{trace: '*.jsonl'}]\n"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = Project(tmp_path_factory.mktemp("recorded"), {"shop.py": AGENT}).root
    subprocess.run([sys.executable, "shop.py"], cwd=root, check=True, capture_output=True)
    return {f"suites/{file.name}": file.read_bytes() for file in root.glob("suites/*.jsonl")}


@pytest.fixture
def project(tmp_path, recorded):
    return Project(tmp_path, {"shop.py": AGENT, "suites/support.yaml": SUITE, **recorded})


def junit_counts(file):
    root = ElementTree.parse(file).getroot()
    return tuple(int(root.get(count)) for count in ("tests", "failures", "errors"))


def test_a_pass_is_one_plain_line_in_a_pipe(project, new_interpreters):
    ran = project.run_process("run")
    assert (ran.status, ran.err) == (0, "")
    [line] = ran.out.splitlines()
    assert line.startswith("pass  support  2 pass  (replay, ")


def test_json_and_junit_agree_with_the_exit_status(project):
    ran = project.run("run", "--json", "--junit", "out/junit.xml", env={"ORDER": "a"})
    [job] = ran.json()["jobs"]
    assert (ran.status, job["job"], job["kind"], job["status"]) == (1, "support", "replay", "fail")
    cases = [(case["name"], case["status"]) for case in job["cases"]]
    assert cases == [("a.jsonl", "pass"), ("b.jsonl", "fail")]
    assert junit_counts(project.root / "out/junit.xml") == (2, 1, 0)


def test_one_case_can_be_tried(project):
    ran = project.run("run", "support", "--case", "a.jsonl", "--json", env={"ORDER": "a"})
    assert ran.status == 0
    assert [case["name"] for case in ran.json()["jobs"][0]["cases"]] == ["a.jsonl"]


def test_an_unset_variable_is_an_error_and_the_rest_run(project):
    project.write("suites/blocked.yaml", f"{SUITE}env: {{A: '${{GONE}}'}}")
    ran = project.run("run")
    assert ran.status == 3
    assert "suites/blocked.yaml:5: the variable GONE is not set" in ran.out
    assert ran.out.endswith("2 jobs: 1 error, 1 pass\n")


def test_a_corrupt_trace_or_an_empty_glob_spoils_only_its_case(project):
    project.write("suites/b.jsonl", b"\x00junk")
    project.write("suites/support.yaml", SUITE.replace("}]", "}, {trace: 'gone/*'}]"))
    ran = project.run("run", "--json")
    assert ran.status == 3
    statuses = [case["status"] for case in ran.json()["jobs"][0]["cases"]]
    assert statuses == ["pass", "error", "error"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["support", "suport"], 'Did you mean "support"?'),
        (["support", "--case", "a.json"], 'Did you mean "a.jsonl"?'),
        (["support", "--repeat", "2"], "for evals"),
        (["--case", "a.jsonl"], "one job"),
        (["support", "--junit", "shop.py/out.xml"], "cannot be written"),
        ([], "canaries/c.yaml:1: "),
    ],
)
def test_with_bad_usage_nothing_is_run(project, arguments, says):
    project.write("canaries/c.yaml", "cases: [{url: nonsense}]")
    ran = project.run("run", *arguments)
    assert (ran.status, ran.out) == (2, "")
    assert says in ran.err


def test_no_jobs_is_not_a_pass(tmp_path):
    ran = Project(tmp_path).run("run", "--json", "--junit", "junit.xml")
    assert (ran.status, ran.json(), "no job" in ran.err) == (3, {"jobs": []}, True)
    assert junit_counts(tmp_path / "junit.xml") == (1, 0, 1)
    assert ">run: There is no job" in (tmp_path / "junit.xml").read_text()


def test_an_undelivered_alert_is_not_a_pass(project):
    with serve(lambda request: Response(status=503)) as receiver:
        project.write("config.yaml", {"alerts": [{"type": "webhook", "url": receiver.url}]})
        assert project.run("run", env={"ORDER": "a"}).status == 1
        ran = project.run("run", "--junit", "junit.xml")
    assert (ran.status, ran.out[:4], "503" in ran.err) == (3, "pass", True)
    assert junit_counts(project.root / "junit.xml") == (3, 0, 1)


def test_ctrl_c_stops_at_once_and_leaves_no_green_junit(project):
    project.write("junit.xml", '<testsuites tests="2" failures="0" errors="0"/>')
    started = project.root / "started"
    project.write("suites/support.yaml", f"{SUITE}sandbox_paths: [../started]\n")
    with project.start(
        *("run", "--junit", "junit.xml"),
        env={"HANG": str(started)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            deadline = time.monotonic() + 60
            while not started.exists():
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "Interrupted.\n")
        finally:
            process.kill()
    assert process.returncode == 130
    assert junit_counts(project.root / "junit.xml") == (1, 0, 1)


def test_a_terminal_gets_a_bar_and_colour(project):
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "100"}
    shown = b""
    with project.start("run", env=env, stdout=terminal, stderr=terminal), suppress(OSError):
        os.close(terminal)
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert b"2/2" in shown
    assert b"\x1b[32mpass\x1b[0m" in shown


def test_a_closed_pipe_does_not_change_the_exit_status(project):
    with project.start("run") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == ("", 0)


def test_hundreds_of_failures_stay_readable(capsys):
    def failed(number, message):
        return CaseResult(f"c{number}", "fail", [Finding("diverged", "breaking", message)])

    cases = [failed(n, "the prompt\x1b[2J changed") for n in range(200)]
    cases += [failed(n, f"call {n} differs") for n in range(200, 240)]
    show_job(JobResult.of("j", "replay", cases), 1.0)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 22
    assert lines[1:3] == [
        "  fail  c0, c1, c2 and 197 more alike",
        r"    diverged: the prompt\x1b[2J changed",
    ]
    assert lines[-1] == "  and 31 more cases (diverged in 31). --verbose shows them all."

    show_job(JobResult.of("j", "replay", cases), 1.0, everything=True)
    assert len(capsys.readouterr().out.splitlines()) == 481


def test_an_eval_shows_its_counts_apart(capsys):
    trials = TrialCounts(passed=3, failed=1, inconclusive=2, error=4)
    summary = EvalSummary(trials, 0.75, (0.3, 0.95), [0.75, 0.5], 12_000, 340, 0.0271, 1.0, {})
    show_job(JobResult.of("j", "eval", [CaseResult("c", "pass", [])], summary=summary), 1.0)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  trials     3 pass, 1 fail, 2 inconclusive, 4 error",
        "  pass rate  75% (95% interval 30% to 95%), pass^1 75%, pass^2 50%",
        "  tokens     12,000 in, 340 out, cost 0.0271",
    ]


@pytest.mark.parametrize("kind", ["replay", "eval"])
def test_a_glob_that_matches_nothing_is_an_error_at_its_line(tmp_path, kind):
    suite = f"kind: {kind}\nagent: json:dumps\ncases:\n  - trace: gone/*.jsonl\n"
    ran = Project(tmp_path, {"suites/a.yaml": suite}).run("run")
    assert ran.status == 3
    assert 'suites/a.yaml:4: no trace matches "gone/*.jsonl"' in ran.out


def test_baselines_outlast_a_change_of_unicode_form(tmp_path):
    def job(name):
        return {"cases": [{"name": name, "tool": "shop:stock"}]}

    tool = "import dejarun\n@dejarun.tool(effect='read')\ndef stock(): return {'left': 1}"
    project = Project(tmp_path, {"shop.py": tool, "canaries/crème.yaml": job("thé")})
    assert project.run("canary", "record").status == 0
    (tmp_path / "canaries/crème.yaml").unlink()
    project.write("canaries/cre\u0300me.yaml", job("the\u0301"))
    assert project.run("run", "crème", "--case", "thé").status == 0
    (folder,) = tmp_path.glob("canaries/baselines/*")
    folder.rename(folder.with_name(safe_name("cre\u0300me")))
    assert project.run("run").status == 0
