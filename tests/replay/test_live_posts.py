"""A POST inside a read that goes live in a trial."""

from contextlib import suppress

import httpx
import pytest

import dejarun
from dejarun.boundary.activate import activate
from dejarun.boundary.core.call import StopRun
from dejarun.boundary.modes.trial import TrialMode
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.runs import recorded


@pytest.mark.parametrize(
    ("endpoint", "on_miss", "is_sent"),
    [("/search", "live", True), ("/create", "live", False), ("/create", {"find": "live"}, True)],
)
def test_it_is_sent_only_if_known_as_a_read(path, endpoint, on_miss, is_sent):
    @dejarun.tool(effect="read")
    def find(endpoint, name):
        client.post(endpoint, json={"name": name})

    with serve(lambda request: Response({})) as site, httpx.Client(base_url=site.url) as client:
        recorded(path, find, "/search", "a")
        trial = TrialMode(read_trace(path), dry_run=True, max_misses=1, on_miss=on_miss)
        with suppress(StopRun), activate(trial):
            find(endpoint, "b")
    assert [each.path for each in site.requests[1:]] == [endpoint] * is_sent
    assert trial.halt is None if is_sent else "on_miss: {find: live}" in trial.halt.finding.remedy
