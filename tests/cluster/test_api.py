"""Changes to what all hosts share, made from a host that does not lead."""

import httpx
import pytest

import dejarun
from dejarun.trace import storage
from tests.cluster.hosts import answer, flush
from tests.support.cli import Project
from tests.support.daemon import Carrier, Daemon, watching
from tests.support.http import serve

pytestmark = pytest.mark.cluster


def test_a_standby_runs_a_job_takes_an_ack_and_marks_a_trace_in_the_bucket(tmp_path, database, s3):
    run_id, _ = answer("Where is my kettle?"), answer("Cancel the lamp")
    flush()
    web = {"listen": "127.0.0.1:0", "admin_token": "a-changing-token"}
    with serve(carrier := Carrier()) as api, serve(lambda request: {}) as hook:
        shared = {"database": database, "traces": {"dir": s3.url}, "web": web}
        alerts = [{"type": "webhook", "url": hook.url, "activity": True}]
        project = watching(tmp_path, api.url, ["a"], "@yearly", alerts=alerts, **shared)
        with Daemon(project) as leader:
            leader.sees("leading")
            with Daemon(project) as standby:
                standby.sees("standing_by")
                url, auth = f"{standby.sees('started')['url']}/api", ("noor", web["admin_token"])
                with httpx.Client(base_url=url, auth=auth, timeout=90, trust_env=False) as site:
                    carrier.broken = {"/a"}
                    assert site.post("/jobs/a/runs?wait=60").json()["status"] == "fail"
                    (alert,) = site.get("/alerts").json()["alerts"]
                    site.post(f"/alerts/{alert['id']}/ack").raise_for_status()
                    (found,) = site.get("/traces?q=kettle").json()["traces"]
                    mark = {"reason": "no answer"}
                    site.post(f"/traces/{found['id']}/marks", json=mark).raise_for_status()
                leader.until(lambda: len(hook.requests) == 2)
            (alert,) = leader.get("/api/alerts", auth=auth).json()["alerts"]
    assert alert["acked_by"] == "noor"
    assert [each.json["state"] for each in hook.requests] == ["firing", "acknowledged"]
    assert [each.id for each in storage.open(s3.url).list(status="failed")] == [run_id]


def test_a_trace_in_a_bucket_is_redacted_further_and_keeps_its_mark(tmp_path, s3):
    dejarun.configure(redact={"personal": False})
    run_id = answer("Call +44 20 7946 0958", phone="+44 20 7946 0958")
    flush()
    project = Project(tmp_path, {"config.yaml": {"redact": {"personal": True}}})
    assert project.run("traces", "mark", run_id, "--reason", "rude").status == 0
    assert "Changed 1 of 1" in project.run("traces", "redact", run_id).out
    shown = project.run("traces", "show", run_id).out + project.run("traces", "list").out
    assert ("rude" in shown, "7946" in shown) == (True, False)
