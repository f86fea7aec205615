"""What holds of `broker` and `database` with no server at all."""

import sys

import pytest

from tests.support.cli import Project

SUITE = {"kind": "replay", "agent": "shop:answer", "cases": []}


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:9/queue",
        "redis://:hunter2/x@127.0.0.1:9",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@",
    ],
)
def test_a_bad_broker_is_refused_with_its_place_and_not_repeated(url, tmp_path):
    ran = Project(tmp_path, {"config.yaml": {"broker": url}}).run("check")
    assert ran.status == 2
    assert "config.yaml:1" in ran.text and "like redis://host:6379/0" in ran.text
    assert "hunter2" not in ran.text


@pytest.mark.parametrize(
    ("settings", "command"),
    [
        ({"broker": "redis://127.0.0.1:9"}, "run"),
        ({"broker": "redis://127.0.0.1:9"}, "worker"),
        ({"database": "postgresql://127.0.0.1:9/history"}, "run"),
    ],
)
def test_without_the_extra_a_command_names_it(settings, command, tmp_path, monkeypatch):
    for package in ("celery", "psycopg"):
        monkeypatch.setitem(sys.modules, package, None)
    ran = Project(tmp_path, {"config.yaml": settings, "suites/a.yaml": SUITE}).run(command)
    assert ran.status == 2
    assert "cluster extra" in ran.err
