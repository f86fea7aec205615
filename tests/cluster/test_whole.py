"""All three settings at once, with no disk in common."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from dejarun.trace import storage
from tests.support.daemon import until
from tests.support.http import serve

pytestmark = pytest.mark.cluster


def test_an_eval_of_another_hosts_failure_outlasts_restarts_of_redis_and_the_store(
    fleet_of, database, redis, s3, tmp_path
):
    with serve(lambda request: {}) as hook:
        alerts = [{"type": "webhook", "url": hook.url}]
        fleet = fleet_of(database=database, broker=redis.url, traces={"dir": s3.url}, alerts=alerts)
        production = os.environ | fleet.env | {"DEJARUN_SPOOL": str(tmp_path / "container")}
        serve_one = [sys.executable, "-c", "import shop; shop.answer('FAIL badly')"]
        subprocess.run(serve_one, cwd=fleet.root, env=production, check=True)
        shutil.rmtree(tmp_path / "container")
        (failure,) = storage.open(s3.url).list()

        fleet.suite(cases=[], seed={}, repeat=6, concurrency=2)
        edited = fleet.env | {"SHOP_PROMPT": "Sell."}
        fleet.suite("regression", kind="replay", env=edited, cases=[{"trace": "runs/hello.jsonl"}])
        fleet.workers(2, env={"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9"})  # they need no bucket
        fleet.model.asked, fleet.model.stall = 0, (3, 4)
        run = fleet.begin("live", "regression")
        until(lambda: fleet.model.asked == 4)
        s3.stop()
        redis.stop()
        fleet.model.go_on.set()
        redis.start()
        until(lambda: len(fleet.trials()) == 6)
        s3.start()
        out, err = run.communicate(timeout=120)

    statuses = {job["job"]: job["status"] for job in json.loads(out)["jobs"]}
    assert statuses == {"live": "fail", "regression": "fail"}, err
    assert fleet.trials() == [(number, "fail") for number in range(1, 7)]
    trials = storage.open(f"{s3.url}/trials")
    assert [storage.read(each.location).header.origin for each in trials.list()] == [failure.id] * 6
    assert [(each.json["job"], each.json["state"]) for each in hook.requests] == [
        ("regression", "firing")
    ]
