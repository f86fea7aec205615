import json
import re
import signal
from pathlib import Path

import httpx
import pytest

from dejarun.cli.demo import copy_deployment
from tests.support.cli import Project
from tests.support.http import serve
from tests.support.model import calls, chat_model, says


def report_of(story):
    return json.loads(Path(re.search(r"Report: (.*)", story)[1]).with_suffix(".json").read_text())


def test_the_top_level_deployment_checks_and_replays_with_nothing_running(tmp_path):
    copy_deployment(tmp_path / "clone")
    project = Project(tmp_path / "clone")
    assert project.run("check").status == 0
    ran = project.run("run", "support", "--json")
    assert [case["status"] for case in ran.json()["jobs"][0]["cases"]] == ["pass"] * 5


def test_the_demo_tells_the_story_and_can_leave_the_daemon_running(tmp_path):
    arguments = ("demo", "--dir", tmp_path / "demo", "--serve")
    with Project(tmp_path).start(*arguments, env={"EXAMPLE_LISTEN": "127.0.0.1:0"}) as demo:
        try:
            story = ""
            while "The daemon is at" not in story and (line := demo.stdout.readline()):
                story += line
            link = Project(tmp_path / "demo").run("serve", "--link").out.strip()
            page = httpx.get(link, follow_redirects=True, trust_env=False)
            demo.send_signal(signal.SIGTERM)
            _, logged = demo.communicate(timeout=60)
        finally:
            demo.kill()
    assert demo.returncode == 0
    assert "Traceback" not in logged
    assert "support-eval" in page.text and "Signed in as admin" in page.text
    assert link.partition("token=")[2] not in story + logged
    assert "scripted stand-in" in story
    assert "2 while recording, 0 since" in story
    assert "firing helpdesk-model" in story.partition("keeps its name")[2]
    moved = story.partition("Did the world change?")[2]
    assert re.search(r"pass\s+support ", moved, re.IGNORECASE)
    for told in ("field_removed", "robots_disallowed", "firing carrier/tracking"):
        assert told in moved
    assert Project(tmp_path / "demo").run("run", "support").status == 0  # its servers are gone
    report = report_of(story)
    assert "simulated calendar" in report["label"]
    assert [answer["changed"] for answer in report["answers"]] == ["no", "yes", "yes"]
    assert report["gaps"] == []
    assert all(all(job["nights"]) for job in report["jobs"])


@pytest.mark.parametrize(
    ("folder", "remedy"), [("config.yaml", "Give a new folder"), ("demo", "Check --model-url")]
)
def test_a_bad_folder_or_a_server_that_is_no_model_gets_a_remedy(tmp_path, folder, remedy):
    with serve(lambda request: "<html>") as server:
        ran = Project(tmp_path).run_process("demo", "--dir", folder, "--model-url", server.url)
    assert (ran.status, remedy in ran.err) == (2, True)


def test_the_demo_asks_the_model_that_it_is_given(tmp_path):
    def reply(body):
        asked = body["messages"][-1]["role"] == "user"
        return calls(("refund", {"order_id": "A-200"})) if asked else says("Done.")

    with chat_model(reply) as model:
        ran = Project(tmp_path).run_process(
            *("demo", "--dir", tmp_path / "demo", "--model-url", model.url, "--model", "mine")
        )
    assert ran.status == 0, ran.text
    assert {request.json["model"] for request in model.requests} == {"mine"}
    assert "scripted" not in ran.out
    assert "did not ask to refund" in ran.out
    assert [job["runs"] for job in report_of(ran.out)["jobs"]] == [1, 1, 1]
