"""An observed canary on traces in a bucket."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

import dejarun
from dejarun.trace import storage
from dejarun.trace.events import Call, End, Header, Tags
from tests.cluster.hosts import flush
from tests.support.cli import Project

pytestmark = pytest.mark.cluster


@dejarun.tool(effect="write")
def refund(fields):
    return dict.fromkeys(fields, 1)


@dejarun.agent
def settle(fields):
    refund(fields)


def test_a_lost_field_is_found_and_dated(s3, tmp_path):
    def serve(times, *fields):
        for _ in range(times):
            settle(fields)
        flush()

    cases = [{"observe": {"agent": "settle"}}]
    files = {"config.yaml": {"traces": {"dir": s3.url}}, "canaries/c.yaml": {"cases": cases}}
    project = Project(tmp_path / "ops", files)
    serve(20, "id", "eta")
    assert project.run("run").status == 3
    serve(5, "id")
    ran = project.run("run")
    assert ran.status == 1 and "refund: $.eta was removed, since" in ran.out


def test_traces_that_are_uploaded_days_late_are_judged_once(s3, tmp_path):
    def upload(days_ago, times, *fields):
        for n in range(times):
            started = now - timedelta(days=days_ago, seconds=n)
            call = Call(1, "tool", "refund", "write", {}, dict.fromkeys(fields, 1))
            lines = Header(2, f"{days_ago:08x}{n:08x}", "settle", started), call, End("ok", 1)
            storage.open(s3.url).upload(msgspec.json.Encoder().encode_lines(lines))
        return project.run("run").status

    now, cases = datetime.now(UTC), [{"observe": {"agent": "settle"}}]
    files = {"config.yaml": {"traces": {"dir": s3.url}}, "canaries/c.yaml": {"cases": cases}}
    project = Project(tmp_path / "ops", files)
    assert [upload(5, 20, "id", "eta"), upload(1, 5, "id", "eta")] == [3, 0]
    assert [upload(3, 6, "id"), upload(0, 0)] == [1, 3]


def test_another_agents_runs_with_long_tags_are_not_downloaded(s3, tmp_path):
    now, tags = datetime.now(UTC), {"session": "x" * 200}
    for n, agent in enumerate(["settle"] * 20 + ["other"] * 10):
        call = Call(1, "tool", "refund", "write", {}, {"id": 1})
        header = Header(2, f"{agent}{n}", agent, now - timedelta(seconds=99 - n))
        data = msgspec.json.Encoder().encode_lines(
            [header, Tags(tags), call, End("ok", 1, tags=tags)]
        )
        storage.open(s3.url).upload(data)
    cases = [{"observe": {"agent": "settle"}}]
    files = {"config.yaml": {"traces": {"dir": s3.url}}, "canaries/c.yaml": {"cases": cases}}
    assert "it learned 1 tool" in Project(tmp_path / "ops", files).run("run").out
    assert not [key for key in s3.downloads() if "/traces/other" in key]
