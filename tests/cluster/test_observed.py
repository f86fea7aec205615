"""An observed canary on traces in a bucket."""

import pytest

import dejarun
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
