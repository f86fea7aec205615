import shlex
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from dejarun.common.results import CaseResult, Finding, JobResult, TrialResult
from dejarun.errors import ConfigError
from dejarun.jobs import Runner
from dejarun.runtime.context import Selection
from tests.support.http import Response


@pytest.fixture
def runner(project):
    with Runner(project.load()) as opened:
        yield opened


def codes(result):
    return [finding.code for finding in result.findings]


def test_a_change_alerts_once_and_its_command_accepts_it(project, carrier, hook):
    assert project.run("run").status == 0
    carrier.handler = lambda request: {"eta": "noon"} if request.path == "/b" else {"at": 1}
    assert [project.run("run").status for _ in range(2)] == [1, 1]
    accepted = project.run(*shlex.split(hook.requests[0].json["accept"])[1:])
    assert (accepted.status, project.run("run").status) == (0, 0)
    assert hook.news() == [("a", "opened"), ("a", "accepted")]


def test_an_undelivered_alert_is_exit_3_until_a_run_delivers_it(project, carrier, hook):
    hook.handler = lambda request: Response("", 502)
    carrier.handler = lambda request: {"at": 1}
    project.run("run")
    carrier.handler = lambda request: {"eta": "noon"}
    ran = project.run("run")
    assert (ran.status, "4 messages not delivered" in ran.err) == (3, True)
    hook.handler = lambda request: "ok"
    assert project.run("run").status == 0


def test_a_job_does_not_overlap_itself_in_this_process_or_another(project, runner, carrier):
    started, finish = Event(), Event()
    carrier.handler = lambda request: started.set() or (finish.wait(100) and {"eta": "noon"})
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(runner.run, "carrier")
        assert started.wait(60)
        second, third = runner.run("carrier"), project.run_process("run", "--json")
        finish.set()
        first.result()
    assert (second.status, codes(second)) == ("error", ["already_running"])
    assert (third.status, third.json()["jobs"][0]["findings"][0]["code"]) == (3, "already_running")
    assert len(runner.store.history("carrier")) == 1


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (KeyError("eta"), "job_crashed", "the job raised KeyError: 'eta'"),
        (ConfigError("a.yaml:3: no such tool."), "job_misconfigured", "a.yaml:3: no such tool."),
    ],
)
def test_a_job_that_raises_is_an_error_that_alerts_and_resolves_nothing(
    runner, carrier, hook, monkeypatch, error, code, message
):
    def raising(job, context):
        raise error

    carrier.handler = lambda request: {"at": 1}
    runner.run("carrier")
    monkeypatch.setattr("dejarun.canary.job.run", raising)
    result = runner.run("carrier")
    runner.deliver()
    assert (result.status, codes(result), result.findings[0].message) == ("error", [code], message)
    assert runner.store.latest()["carrier"].result == result
    assert hook.news() == [("a", "opened"), ("b", "opened"), (None, "opened")]


@pytest.mark.parametrize(
    ("cases", "status", "code"),
    [([{"url": "${NO_SUCH_URL}"}], "error", "variable_unset"), ([], "inconclusive", "empty_job")],
)
def test_a_job_that_checks_nothing_alerts(project, hook, cases, status, code):
    project.write("canaries/carrier.yaml", {"cases": cases})
    ran = project.run("run", "--json")
    assert (ran.status, ran.json()["jobs"][0]["status"]) == (3, status)
    assert [finding["code"] for finding in hook.requests[0].json["findings"]] == [code]


@pytest.mark.parametrize("kind", ["replay", "eval"])
def test_emptying_a_suite_resolves_its_alert_and_raises_another(project, hook, kind):
    project.write("agent.py", "def answer(): ...")
    suite = {"kind": kind, "agent": "agent:answer"}
    project.write("suites/s.yaml", {**suite, "cases": [{"trace": "missing.jsonl"}]})
    assert [project.run("run", "s").status for _ in range(2)] == [3, 3]
    project.write("suites/s.yaml", {**suite, "cases": []})
    project.run("run", "s")
    assert sorted(reason for _, reason in hook.news()) == ["opened", "opened", "removed"]


def test_a_run_that_is_stopped_is_no_pass_and_resolves_nothing(runner, carrier):
    carrier.handler = lambda request: {"at": 1}
    runner.run("carrier")
    before, stopping = runner.store.open_incidents(), Event()
    stopping.set()
    result = runner.run("carrier", stopping=stopping)
    assert (result.status, codes(result)) == ("inconclusive", ["interrupted"])
    assert runner.store.latest()["carrier"].state == "interrupted"
    assert runner.store.open_incidents() == before


def test_ctrl_c_leaves_an_interrupted_run_and_a_free_job(runner, monkeypatch):
    def interrupted(job, context):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dejarun.canary.job.run", interrupted)
        runner.run("carrier")
    runner.run("carrier")
    assert [run.state for run in runner.store.history("carrier")] == ["finished", "interrupted"]


def test_a_selection_is_kept_apart_from_history_and_alerts(runner, carrier):
    carrier.handler = lambda request: {"at": 1}
    result = runner.run("carrier", Selection(("b",)))
    assert [(case.name, case.status) for case in result.cases] == [("b", "fail")]
    assert runner.store.history("carrier") == runner.store.open_incidents() == []
    assert [run.ad_hoc for run in runner.store.history("carrier", ad_hoc=True)] == [True]


@pytest.mark.parametrize("job", ["carrier", "replays", "seeded"])
def test_an_unknown_case_is_bad_usage_and_stores_nothing(project, runner, job):
    project.write("agent.py", "def answer(): ...")
    agent = {"agent": "agent:answer"}
    project.write("suites/replays.yaml", {"kind": "replay", **agent, "cases": [{"trace": "t"}]})
    project.write("suites/seeded.yaml", {"kind": "eval", **agent, "seed": {}})
    ran = project.run("run", job, "--case", "nonesuch")
    assert (ran.status, '"nonesuch"' in ran.err, runner.store.jobs()) == (2, True, [])


def test_secrets_in_findings_are_not_stored_printed_or_sent(project, hook, monkeypatch):
    leak = "sent plumplumplum for mia@customer.example \ud800"
    findings = [Finding("leak", "breaking", leak, path=leak, detail=leak, remedy=leak)]

    def leaking(job, context):
        context.store.add_trials(context.run_id, TrialResult("a", 1, "fail", findings))
        return JobResult.of(job.name, "canary", [CaseResult("a", "fail", findings)], findings)

    monkeypatch.setattr("dejarun.canary.job.run", leaking)
    case = {"url": "http://127.0.0.1:9", "headers": {"X-Shop": "${SHOP_TOKEN}"}}
    project.write("canaries/carrier.yaml", {"cases": [case]})
    ran = project.run("run", "--json", env={"SHOP_TOKEN": "plumplumplum"})
    stored = b"".join(path.read_bytes() for path in project.root.glob(".dejarun/*.db"))
    for seen in (ran.text.encode(), stored, hook.requests[0].body):
        assert b"user1@redacted.example" in seen
        assert b"plumplum" not in seen and b"mia@" not in seen


def test_a_report_summary_goes_only_to_receivers_that_ask(project, hook):
    asks = {"type": "webhook", "url": f"{hook.url}/asks", "report": True}
    project.write("config.yaml", {"alerts": [asks, {"type": "webhook", "url": hook.url}]})
    with Runner(project.load()) as runner:
        report = runner.report()
        assert runner.deliver() == []
    assert [(r.path, r.json["summary"]) for r in hook.requests] == [("/asks", report.summary)]


def test_a_runner_that_keeps_nothing_writes_no_file_and_alerts_nobody(project, carrier, hook):
    carrier.handler = lambda request: {"at": 1}
    deployment = project.load()
    before = set(deployment.root.rglob("*"))
    with Runner(deployment, keep=False) as runner:
        assert runner.run("carrier").status == "fail"
        assert runner.deliver() == []
        scratch = runner.deployment.settings.state
    assert (set(deployment.root.rglob("*")), scratch.exists()) == (before, False)
    assert hook.news() == []
