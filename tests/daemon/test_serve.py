"""`dejarun serve` as a real process."""

import json
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event, Thread

import pytest

from benchmarks import daemon_faults, daemon_soak
from dejarun import daemon as library
from dejarun.jobs import Runner, open_history
from tests.support.cli import Project
from tests.support.daemon import SETTINGS, Carrier, Daemon, stored_runs, until, watching
from tests.support.http import serve
from tests.support.model import chat_model, says

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")

AGENT = """
import os
import dejarun
import httpx

@dejarun.agent(model="m")
def answer(question):
    body = {"model": "m", "messages": [{"role": "user", "content": question}]}
    url, headers = os.environ["MODEL_URL"] + "/v1/chat/completions", {"x-pid": str(os.getpid())}
    reply = httpx.post(url, json=body, headers=headers, timeout=120, verify=False)
    return reply.json()["choices"][0]["message"]["content"]
"""
RECORD = "import dejarun, shop\nwith dejarun.record('suites/hello.jsonl'): shop.answer('Hello')"
IMPATIENT = """
from dejarun.cli import main
from dejarun.store import open_store

open_store.__kwdefaults__["timeout"] = 1
main()
"""
REPLAY = {"kind": "replay", "agent": "shop:answer", "cases": [{"trace": "hello.jsonl"}]}
EVAL = {
    **REPLAY,
    "kind": "eval",
    "repeat": 2,
    "concurrency": 1,
    "cases": [{"trace": "hello.jsonl", "expect": [{"says": "Hi"}]}],
}


@pytest.fixture
def carrier():
    with serve(Carrier()) as server:
        yield server


@pytest.fixture
def hook():
    with serve(lambda request: {}) as server:
        yield server


def add_agent(project, model):
    env = {"MODEL_URL": model.url}
    project.write("shop.py", AGENT)
    project.python(RECORD, env=env)
    return env


def ran_days_ago(project, job, days):
    then = datetime.now(UTC) - timedelta(days=days)
    with Runner(project.load(), clock=lambda: then) as runner:
        runner.run(job)


def test_scheduled_replay_eval_canary_report_and_webhook(tmp_path, carrier, hook):
    project = watching(
        tmp_path,
        carrier.url,
        ["carrier"],
        report={"schedule": "every 3s"},
        alerts=[{"type": "webhook", "url": f"{hook.url}/hooks/written-in-the-file"}],
        heartbeat="${PING}",
    )
    with chat_model(lambda body: says("Hi")) as model:
        env = add_agent(project, model) | {"PING": f"{hook.url}/ping/from-a-variable"}
        project.write("suites/support.yaml", {**REPLAY, "schedule": "every 3s"})
        project.write("suites/quality.yaml", {**EVAL, "schedule": "every 3s"})
        with Daemon(project, env) as daemon:
            for kind in ("replay", "eval", "canary"):
                daemon.sees("run_finished", kind=kind, status="pass")
            carrier.handler.broken = {"/carrier"}
            project.write("shop.py", AGENT.replace('"content": question', '"content": "Bye"'))
            daemon.sees("run_finished", job="support", status="fail")  # on the edited code
            alert = daemon.until(
                lambda: [r.json for r in hook.requests if b'"canary"' in r.body and r.json["case"]]
            )[0]
            report = daemon.sees("report_written", len(daemon.events("report_written")) + 2)
            metrics = daemon.get("/metrics").text
            health = daemon.get("/healthz").json()
            assert health == {"status": "ok", "role": "leader", "problems": []}
            assert "carrier" in daemon.get("/").text
            assert daemon.stop() == 0
    assert (alert["state"], alert["job"], alert["case"]) == ("firing", "carrier", "parcel")
    assert [each["code"] for each in alert["findings"]] == ["field_removed"]
    assert "$.eta" in Path(report["path"]).read_text()
    assert 'dejarun_job_status{kind="canary",name="carrier",status="fail"} 1.0' in metrics
    assert 'dejarun_job_pass_ratio{kind="eval",name="quality"} 1.0' in metrics
    assert "/ping/from-a-variable" in [request.path for request in hook.requests]
    assert all({"time", "level", "event", "message"} <= json.loads(x).keys() for x in daemon.lines)
    assert "written-in-the-file" not in daemon.log
    assert "from-a-variable" not in daemon.log


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics_and_they_need_the_token(tmp_path, carrier):
    web = {**SETTINGS["web"], "token": "open-sesame-0123456789"}
    with Daemon(watching(tmp_path, carrier.url, ["carrier"], web=web)) as daemon:
        daemon.sees("run_finished")
        assert daemon.get("/healthz").status_code == 200
        assert daemon.get("/metrics").status_code == 401
        metrics = daemon.get("/metrics", headers={"authorization": f"Bearer {web['token']}"})
    assert "dejarun_job_last_run_timestamp_seconds{" in metrics.text
    subprocess.run(["promtool", "check", "metrics"], input=metrics.content, check=True)


def test_missed_runs_happen_once_at_start(tmp_path, carrier):
    project = watching(tmp_path, carrier.url, ["missed", "fresh", "new"], "@yearly")
    ran_days_ago(project, "missed", 2000)
    ran_days_ago(project, "fresh", 0)
    for first_start in (True, False):
        with Daemon(project) as daemon:
            daemon.sees("run_finished" if first_start else "pruned")
            assert daemon.stop() == 0
        assert [line["job"] for line in daemon.events("run_started")] == ["missed"] * first_start


def test_reload_keeps_the_last_good_configuration(tmp_path, carrier):
    project = watching(
        tmp_path, carrier.url, ["carrier"], "@yearly", report={"schedule": "every 1s"}
    )
    file = project.root / "canaries/carrier.yaml"
    good = file.read_text().replace("'@yearly'", "every 1s")
    with Daemon(project) as daemon:
        daemon.sees("pruned")
        file.write_text(good)
        daemon.sees("run_finished")
        file.write_text(good.replace("schedule", "shedule"))
        assert "canaries/carrier.yaml:1" in daemon.sees("config_refused")["message"]
        daemon.sees("run_finished", len(daemon.events("run_finished")) + 2)
        assert daemon.get("/healthz").json()["problems"] == ["config_refused"]
        report = daemon.sees("report_written", len(daemon.events("report_written")) + 2)
        for page in (daemon.get("/").text, Path(report["path"]).read_text()):
            assert "shedule" in page
            assert "quiet" not in page
        file.write_text(good)
        daemon.sees("problem_ended")
        reloads = len(daemon.events("reloaded"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.sees("reloaded", reloads + 1)
        project.write("config.yaml", {**SETTINGS, "state": "elsewhere"})
        assert '"state" cannot change' in daemon.sees("config_refused", 2)["message"]


def test_a_second_daemon_is_refused_and_a_running_job_is_drained(tmp_path, carrier):
    project, asked, release = watching(tmp_path, carrier.url, ["carrier"]), Event(), Event()
    carrier.handler = lambda request: (asked.set(), release.wait(90), Carrier()(request))[-1]
    with Daemon(project) as daemon:
        daemon.until(asked.is_set)
        second = project.run("serve")
        assert (second.status, "already running" in second.err) == (2, True)
        assert "already running" in project.run("run", "carrier").text
        daemon.process.terminate()
        daemon.sees("draining")
        release.set()
        assert daemon.wait() == 0
    runs = stored_runs(project, "carrier")
    assert [(run.state, run.status) for run in runs] == [("finished", "pass")]


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        ran = Project(tmp_path, {"config.yaml": {"web": {"listen": listen}}}).run("serve")
    assert ran.status == 2
    assert f"cannot listen on {listen} (Address already in use)" in ran.err


@linux_only
@pytest.mark.parametrize("ending", ["kill", "hurry"])
def test_an_interrupted_eval_keeps_its_trials_and_leaves_no_worker(tmp_path, ending):
    project, release = Project(tmp_path, {"config.yaml": SETTINGS}), Event()

    def reply(body):
        if len(model.requests) > 2:  # after the recording and the first trial
            release.wait(120)
        return says("Hi")

    with chat_model(reply) as model:
        env = add_agent(project, model)
        project.write("suites/quality.yaml", {**EVAL, "schedule": "every 1s"})
        with Daemon(project, env) as daemon, open_history(project.load()) as store:
            daemon.until(lambda: len(model.requests) > 2 and store.trials(1))
            if ending == "kill":
                daemon.kill()
            else:
                until(lambda: daemon.process.terminate() or daemon.process.poll() is not None, 25)
                daemon.wait()
                assert daemon.events("run_interrupted", job="quality")
            until(lambda: not Path("/proc", model.requests[-1].headers["x-pid"]).exists())
            assert store.run(1).state == "interrupted"
            assert [trial.status for trial in store.trials(1)] == ["pass"]
        release.set()


def says_so_and_recovers(daemon, words, mend):
    daemon.until(lambda: words in daemon.log)
    assert daemon.get("/healthz").status_code == 503
    assert "dejarun_healthy 0.0" in daemon.get("/metrics").text
    assert words in daemon.get("/").text
    mend()
    daemon.sees("run_finished", len(daemon.events("run_finished")) + 1)
    daemon.until(lambda: daemon.get("/healthz").json()["status"] == "ok")


@linux_only
def test_a_disk_that_takes_no_more(tmp_path, carrier):
    with Daemon(watching(tmp_path, carrier.url, ["carrier"])) as daemon:
        daemon.sees("run_finished")
        pid, size = daemon.process.pid, resource.RLIMIT_FSIZE
        usual = resource.prlimit(pid, size)
        resource.prlimit(pid, size, (0, usual[1]))
        says_so_and_recovers(daemon, "disk is full", lambda: resource.prlimit(pid, size, usual))


def test_a_locked_database(tmp_path, carrier, monkeypatch):
    monkeypatch.setattr("tests.support.cli.COMMAND", [sys.executable, "-P", "-c", IMPATIENT])
    with Daemon(watching(tmp_path, carrier.url, ["carrier"])) as daemon:
        daemon.sees("run_finished")
        with closing(sqlite3.connect(tmp_path / ".dejarun/dejarun.db", timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            daemon.sees("job_failed")
            says_so_and_recovers(daemon, "locked by another program", other.rollback)


def test_a_job_that_raises_is_an_alert_and_its_secrets_stay_out_of_the_log(
    tmp_path, carrier, hook, monkeypatch, capsys
):
    def explode(job, context):
        raise RuntimeError("sent plain-looking-value to https://example.com/hooks/private")

    monkeypatch.setenv("HOOK_KEY", "plain-looking-value")
    alerts = [{"type": "webhook", "url": hook.url + "/${HOOK_KEY}"}]
    project, stop = watching(tmp_path, carrier.url, ["carrier"], alerts=alerts), Event()
    monkeypatch.setattr("dejarun.canary.job.run", explode)
    thread = Thread(target=library.serve, args=[project.config], kwargs={"stop": stop})
    thread.start()
    try:
        until(lambda: hook.requests and len(stored_runs(project, "carrier")) > 1)
    finally:
        stop.set()
        thread.join()
    log = capsys.readouterr().err
    assert hook.requests[0].json["findings"][0]["code"] == "job_crashed"
    assert "the job raised RuntimeError" in log
    assert "plain-looking-value" not in log
    assert "private" not in log


def test_retention_runs_at_start(tmp_path, carrier):
    project = watching(tmp_path, carrier.url, ["carrier"], None, history={"results": "7d"})
    for days in (30, 20, 1):
        ran_days_ago(project, "carrier", days)
    with Daemon(project) as daemon:
        daemon.sees("pruned")
        assert daemon.get("/healthz").json()["problems"] == ["nothing_scheduled"]
    assert "Nobody is sent alerts" in daemon.log
    assert len(stored_runs(project, "carrier")) == 1


def test_a_receiver_without_its_variable_is_a_problem(tmp_path, carrier):
    alerts = [{"type": "webhook", "url": "${NO_SUCH_HOOK}"}]
    with Daemon(watching(tmp_path, carrier.url, ["carrier"], alerts=alerts)) as daemon:
        assert "NO_SUCH_HOOK" in daemon.sees("receiver_unset")["message"]
        assert daemon.get("/healthz").json()["status"] == "degraded"


def test_a_few_kills_lose_nothing(tmp_path):
    assert daemon_faults.run(tmp_path, kills=3, seed=1)["finished"] > 0


@linux_only
def test_a_short_soak_leaks_no_thread_or_file(tmp_path, new_interpreters):
    parts, errors = daemon_soak.run(tmp_path, runs=100, jobs=8)
    assert errors == []
    (memory, threads, files), last = parts[1], parts[-1]
    assert last[0] < min(memory * 1.2, 150)
    # Sixty runs lie between the two, so one leak for each run cannot hide in this margin.
    assert last[1] < threads + 20
    assert last[2] < files + 40
