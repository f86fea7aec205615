"""Importing into a bucket."""

from datetime import UTC, datetime, timedelta

import pytest

from dejarun.trace import storage
from tests.importing.exports import START, TRACE, lines, otlp, spans
from tests.support.cli import Project

pytestmark = pytest.mark.cluster


def test_an_old_run_is_stored_at_once_grows_and_is_marked_and_kept(s3, tmp_path):
    whole, score = spans(error="it crashed"), {"traceId": TRACE, "name": "vote", "value": 0}
    parts = {"a": lines(otlp(whole[0])), "b": lines(otlp(*whole)), "c": lines(score)}
    project, folder = Project(tmp_path, parts), storage.open(s3.url)
    for part, reason in zip(parts, (None, "it crashed", "vote is 0"), strict=True):
        assert project.run("import", part, "--failed", "vote < 1").status == 0
        (run,) = folder.list(status="failed" if reason else "ok")
        assert (run.reason, len(folder.list())) == (reason, 1)
    assert not folder.prune(timedelta(days=1), datetime.now(UTC))
    trace = storage.read(run.location)
    assert (trace.header.started.timestamp(), len(trace.calls), len(trace.marks)) == (START, 3, 1)
