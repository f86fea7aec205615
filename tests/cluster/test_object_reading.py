"""Listing, marking, seeding and retention in a bucket, and the commands and pages above them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import time_machine

import dejarun
from dejarun.evals.seeding import seed
from dejarun.jobs import Runner
from dejarun.report.wording import case_id
from dejarun.trace import storage
from tests.cluster.hosts import AGENT, answer, flush, run_host, spooled, start_host
from tests.report.browsing import client_of
from tests.support.cli import Project
from tests.support.daemon import until
from tests.support.http import Response
from tests.support.s3 import refusal

pytestmark = pytest.mark.cluster

SAMPLE = Path(__file__).parents[1] / "fixtures" / "bucket-1.json"
DAY = timedelta(days=1)


def now():
    return datetime.now(UTC)


def downloaded_traces(s3):
    return [key for key in s3.downloads() if key.endswith(".jsonl")]


def test_more_than_a_page_is_listed_seeded_and_pruned_without_downloads(s3):
    with time_machine.travel(now().replace(minute=0).timestamp()):  # so all are in one listing
        good = [answer("hi", n=n) for n in range(1010)]
        failed = [answer(f"fail on order {n}") for n in range(120)] + [answer("fail otherwise")]
    flush()
    folder = storage.open(s3.url)

    s3.requests.clear()
    found = folder.list(status="ok")
    assert {each.id: each.tags for each in found} == {i: {"n": str(n)} for n, i in enumerate(good)}
    assert found == sorted(found, key=lambda each: (each.started, each.id), reverse=True)
    assert any("continuation-token" in request.path for request in s3.requests)
    assert s3.downloads() == [] and len(s3.requests) <= 7

    assert sorted(each.id for each in folder.list(status="failed")) == sorted(failed)
    assert len(s3.downloads()) == len(failed) and downloaded_traces(s3) == []

    s3.requests.clear()
    first = folder.page("failed", None, 3)
    second = folder.page("failed", first.traces[-1].id, 3)
    assert len(s3.downloads()) == 6 and second.more
    assert first.traces + second.traces == folder.list(status="failed", limit=6)

    s3.requests.clear()
    assert folder.find(good[500]).endswith(f"/{good[500]}.jsonl") and len(s3.requests) == 1

    seeded = seed(folder, "answer", since=now() - DAY, limit=5, pinned=(), covered=())
    assert sorted(each.copies for each in seeded.chosen) == [1, 100]
    assert (seeded.left_out, len(downloaded_traces(s3))) == (20, 101)

    s3.requests.clear()
    assert len(folder.prune(DAY, now() + 2 * DAY)) == len(good + failed)
    # The one download names the reference runs that evals watch, which are kept.
    assert [key.rpartition("/")[2] for key in s3.downloads()] == ["retention.json"]
    assert s3.objects() == [] and len(s3.requests) < 21


def test_the_newest_traces_and_the_oldest_are_reached_without_listing_the_rest(s3):
    start, ids = now() - 2 * DAY, []
    for hours in range(40):
        with time_machine.travel((start + timedelta(hours=hours)).timestamp(), tick=False):
            ids.append(answer("fail" if hours % 3 else "hi"))
    flush()
    folder = storage.open(s3.url)
    assert [each.id for each in folder.list()] == ids[::-1]

    def hours_listed():
        return len({path for r in s3.requests for path in re.findall(r"=.*%2F\d{8}T\d\d", r.path)})

    s3.requests.clear()
    assert [each.id for each in folder.list(limit=3)] == ids[:-4:-1]
    assert hours_listed() == 3
    s3.requests.clear()
    assert len(folder.prune(DAY, start + DAY + timedelta(minutes=90))) == 2
    assert hours_listed() <= 4  # each is listed, and looked at again after the delete
    assert [each.id for each in folder.list()] == ids[:1:-1]


def test_filters_and_tags_too_long_for_a_name(s3):
    long = answer("hi", note="né/" * 300)
    failed = answer("fail for ada@shop.example")
    flush()
    folder = storage.open(s3.url)
    assert [(each.id, each.tags) for each in folder.list("answer", "ok")] == [
        (long, {"note": "né/" * 300})
    ]
    assert [(each.id, each.reason) for each in folder.list(status="failed")] == [
        (failed, "fail for user1@redacted.example")
    ]
    assert folder.list(agent="other") == folder.list(since=now() + timedelta(seconds=1)) == []
    assert max(len(key.rpartition("/")[2]) for key in s3.objects()) <= 255
    assert not any(b"ada@shop" in s3.get(key) for key in s3.objects())


def test_marks_from_other_hosts_at_once_are_all_kept(s3, tmp_path):
    (run_id,), _ = run_host("print(answer('hi'))", DEJARUN_SPOOL=tmp_path / "afar")
    reasons = [f"reason {n}" for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda reason: dejarun.mark(run_id, reason), reasons))
    dejarun.mark(run_id[:6], "wrote to ada@shop.example", call=1)
    folder = storage.open(s3.url)
    *earlier, last = storage.read(folder.find(run_id)).marks
    assert sorted(mark.reason for mark in earlier) == reasons
    assert (last.reason, last.call) == ("wrote to user1@redacted.example", 1)
    (summary,) = folder.list()
    assert (summary.status, summary.reason, summary.calls) == ("failed", last.reason, 1)
    assert folder.list(status="failed") == [summary] and folder.list(status="ok") == []
    with pytest.raises(dejarun.TraceError, match="there is no call 9"):
        dejarun.mark(run_id, "wrong", call=9)


def test_a_mark_can_come_before_the_upload_only_on_the_recording_host(s3, tmp_path, monkeypatch):
    with start_host("answer('hang')") as host:
        run_id = host.stdout.readline().strip()
        with monkeypatch.context() as other, pytest.raises(dejarun.TraceError, match="again later"):
            other.setenv("DEJARUN_SPOOL", str(tmp_path / "afar"))
            dejarun.mark(run_id, "from afar")
        dejarun.mark(run_id, "from here")
        host.communicate("\n", timeout=120)
    folder = storage.open(s3.url)
    (summary,) = folder.list()
    trace = storage.read(summary.location)
    assert (summary.reason, trace.problem, len(trace.marks)) == ("from here", None, 1)


def load_sample(s3):
    sample = json.loads(SAMPLE.read_text())
    for key, text in sample.items():
        s3.put(f"fleet/{key}", text.encode())
    return [f"fleet/{key}" for key in sample]


def test_the_first_layout_is_still_read(s3):
    load_sample(s3)
    folder = storage.open(s3.url)
    found = folder.list()
    assert [(each.status, each.reason, each.tags) for each in found] == [
        ("failed", "wrong order", {}),
        ("failed", "fail to find it", {}),
        ("ok", None, {"user": "u1"}),
    ]
    assert [storage.read(each.location).reason for each in found] == [each.reason for each in found]


def test_retention_removes_old_traces_with_their_marks_and_nothing_else(s3):
    ours, folder = load_sample(s3), storage.open(s3.url)
    newest, middle, oldest = folder.list()
    hour = f"{oldest.started:%Y%m%dT%H}"
    foreign = [
        "fleet/20200101T000000Z-answer.abc.jsonl",
        f"fleet/dejarun-1/runs/{hour}/{hour}-notes.json",
        "fleet/dejarun-1/traces/unlisted.jsonl",
        *(key.replace("fleet/", "fleet-2/") for key in ours),
        *(key.replace("dejarun-1/", "dejarun-2/") for key in ours),
    ]
    for key in foreign:
        s3.put(key, b"x")
    assert folder.prune(DAY, middle.started + DAY, dry_run=True) == [oldest.location]
    assert len(folder.list()) == 3
    assert folder.prune(DAY, middle.started + DAY) == [oldest.location]
    assert folder.prune(DAY, newest.started + 2 * DAY, [middle.location]) == [newest.location]
    left = [key for key in ours if middle.id in key or key.endswith("retention.json")]
    assert sorted(s3.objects()) == sorted(foreign + left)


def test_a_delete_that_is_silently_refused_is_an_error(s3):
    ours = load_sample(s3)
    refused = "<DeleteResult><Error><Key>k</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    s3.intercept = lambda request: Response(refused) if request.method == "POST" else None
    with pytest.raises(dejarun.DejarunError, match="Allow deleting objects"):
        storage.open(s3.url).prune(DAY, now() + 9000 * DAY)
    assert sorted(s3.objects()) == sorted(ours)


def test_a_recorder_prunes_as_the_deployment_declared(s3, tmp_path):
    with dejarun.record(tmp_path / "run.jsonl") as run:
        pass
    folder, text = storage.open(s3.url), (tmp_path / "run.jsonl").read_text()
    folder.declare(90 * DAY)
    for age in (60, 100):
        folder.save(text.replace(run.id, f"aged-{age}"), at=now() - age * DAY)
    until(lambda: not spooled() and [each.id for each in folder.list()] == ["aged-60"])


@pytest.fixture
def project(s3, tmp_path):
    suite = {"kind": "eval", "agent": "shop:answer", "repeat": 1, "seed": {}}
    files = {
        "config.yaml": {"traces": {"dir": s3.url}},
        "shop.py": AGENT,
        "suites/live.yaml": suite,
    }
    return Project(tmp_path / "project", files)


def test_an_eval_its_pages_the_report_and_the_commands_work_on_a_bucket(s3, project):
    (run_id,), _ = run_host("print(answer('fail to find it'))")
    assert "No problems" in project.run("check").out
    ran = project.run("run", "live", "--json")
    (case,) = ran.json()["jobs"][0]["cases"]
    location = f"{s3.url}/dejarun-1/traces/{run_id}.jsonl"
    assert (case["status"], case["trace"]) == ("fail", location), ran.text
    flush()
    command = re.search(rf'dejarun (traces diff {s3.url}/trials/[^"]+)', ran.out)[1]
    shown = project.run(*command.split())
    assert run_id in shown.out, shown.text
    assert len(storage.open(f"{s3.url}/trials").list()) == len(storage.open(s3.url).list()) == 1
    assert project.run("report").status == 0
    assert "tool look_up" in project.run("canary", "suggest").text

    deployment = project.load()
    with Runner(deployment, clock=lambda: now() + 400 * DAY) as runner:
        site = client_of(deployment, runner.store)
        of_case = f"/runs/1/cases/{case_id(case['name'])}"
        for path in ("/traces", f"/traces/{run_id}", of_case, f"{of_case}/trials/1"):
            page = site.get(path)
            assert page.status_code == 200 and "fail to find it" in page.text, path
        assert site.get(f"/traces/{'0' * 16}").status_code == 404
        pruned = runner.prune()
    assert (pruned.traces, pruned.trial_traces, pruned.problems) == (1, 1, [])
    assert all(key.endswith("retention.json") for key in s3.objects())


def test_the_traces_commands_work_on_a_bucket(s3, project):
    def traces(*arguments):
        ran = project.run("traces", *arguments)
        assert ran.status == 0, ran.text
        return ran.text

    (older, run_id), _ = run_host("print(answer('first'), answer('second'))")
    assert run_id in traces("list", "--limit", 1) and older not in traces("list", "--limit", 1)
    assert "SECOND" in traces("show", run_id[:8])
    traces("mark", run_id[:8], "--call", 1, "--reason", "it shouted")
    assert "it shouted" in traces("list", "--status", "failed")
    assert "Nothing flagged in 2 traces" in traces("scan")

    project.run("run", "live")
    flush()
    (trial,) = storage.open(f"{s3.url}/trials").list()
    assert "look_up" in traces("diff", trial.id)
    project.write("suites/kept.yaml", {"kind": "replay", "agent": "shop:answer", "cases": []})
    promoted = project.run("promote", older, "--suite", "kept")
    assert promoted.status == 0, promoted.text
    (copy,) = (project.root / "suites/kept").glob("*.jsonl")
    assert "FIRST" in traces("show", copy)

    assert "Removed 0 traces older than 30d" in traces("prune")
    assert "Removed 2 traces" in traces("prune", "--older-than", "1ms")


def test_a_search_reads_one_pack_for_an_hour_that_is_over(s3):
    with time_machine.travel((now() - DAY).replace(minute=0).timestamp()):
        ids = [answer(f"about parcel-{n}") for n in range(5)]
    flush()
    folder = storage.open(s3.url)
    assert [each.id for each in folder.list(search="PARCEL-3")] == ids[3:4]
    folder.pack(now())
    s3.requests.clear()
    assert [each.id for each in folder.list(search="PARCEL-3")] == ids[3:4]
    assert [key.split("/")[-2] for key in s3.downloads()] == ["packs"]


def test_redacting_hides_a_value_in_every_object_and_keeps_the_marks(s3, project):
    with time_machine.travel((now() - DAY).timestamp()):
        run_id = answer("about parcel-77")
    flush()
    dejarun.mark(run_id, "lost parcel-77")
    folder = storage.open(s3.url)
    folder.pack(now())
    unmarked = storage.text(location := folder.find(run_id)).rpartition('{"type":"mark"')[0]
    with pytest.raises(dejarun.TraceError, match="marked meanwhile"):
        storage.rewrite(location, unmarked.encode())

    project.write("config.yaml", {"traces": {"dir": s3.url}, "redact": {"patterns": ["parcel-77"]}})
    ran = project.run("traces", "redact", run_id)
    assert (ran.status, "Changed 1 of 1 trace" in ran.out) == (0, True), ran.text
    assert [key for key in s3.objects() if b"parcel-77" in s3.get(key)] == []
    (summary,), trace = folder.list(), storage.read(location)
    assert (summary.status, trace.problem, len(trace.marks)) == ("failed", None, 1)


def test_a_store_that_fails_midway_does_not_shrink_an_eval(s3, project):
    run_host("answer('fail here'), answer('fail there')")
    s3.intercept = lambda request: refusal() if request.path.endswith(".jsonl") else None
    ran = project.run("run", "live", "--json")
    assert (ran.status, ran.json()["jobs"][0]["status"]) == (3, "error")
    assert "Access Denied" in ran.text and "Traceback" not in ran.text


@pytest.mark.parametrize("trouble", ["down", "refusing", "no bucket"])
def test_a_store_that_cannot_be_listed_is_never_taken_for_an_empty_one(s3, project, trouble):
    url = "s3://no-such-bucket/fleet" if trouble == "no bucket" else s3.url
    project.write("config.yaml", {"traces": {"dir": url}})
    if trouble == "down":
        s3.stop()
    elif trouble == "refusing":
        s3.intercept = lambda request: refusal()
    with pytest.raises(dejarun.DejarunError, match=f"{url}: .* Check the bucket"):
        storage.open(url).list()
    assert f"{url}: " in project.run("check").err
