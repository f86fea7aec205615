"""OTLP over HTTP. A new `Ingest` on the same folder is a restarted daemon."""

import gzip
from pathlib import Path

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from starlette.applications import Starlette
from starlette.testclient import TestClient

from dejarun.daemon import ingest
from dejarun.daemon.health import Health
from dejarun.importing import backlog
from tests.importing.exports import (
    MESSAGES,
    bodies,
    lines,
    on_disk,
    otlp,
    protobuf,
    request,
    span,
    spans,
    stored,
)
from tests.support.cli import Project
from tests.support.daemon import Daemon

TOKEN = "token-of-the-exporters"
JSON, PROTOBUF = "application/json", "application/x-protobuf"


class Receiver:
    def __init__(self, project):
        deployment, self.now, self.health = project.load(), 0, Health(str)
        self._ingest = ingest.Ingest(lambda: deployment, self.health, lambda: self.now)
        self._client = TestClient(Starlette(routes=self._ingest.routes()))

    def post(self, body, media_type=JSON, token=TOKEN, signal="traces", coding=""):
        headers = {"content-type": media_type, "content-encoding": coding}
        headers["authorization"] = f"Bearer {token}"
        return self._client.post(f"/v1/{signal}", content=body, headers=headers)

    def send(self, *items):
        return self.post(lines(otlp(*items))).status_code

    def wait(self, seconds):
        self.now += seconds
        self._ingest.write_due()


@pytest.fixture
def project(tmp_path):
    web = {"listen": "127.0.0.1:0", "ingest_token": TOKEN, "token": "token-of-the-pages"}
    return Project(tmp_path, {"config.yaml": {"web": web}})


def test_a_run_is_written_soon_after_its_root_and_other_traces_never(project):
    receiver, (first, second, root) = Receiver(project), spans()
    taken = receiver.post(gzip.compress(protobuf(otlp(first))), PROTOBUF, coding="gzip")
    assert (taken.status_code, taken.headers["content-type"], taken.content) == (200, PROTOBUF, b"")
    assert receiver.send(second, span(9, {"http.route": "/ping"}, trace="ab" * 16)) == 200
    receiver.wait(backlog.AFTER_ROOT)
    assert not stored(project)
    receiver.send(root)
    receiver.wait(backlog.AFTER_ROOT)
    receiver.wait(backlog.KEPT)
    (trace,) = stored(project)
    assert (trace.header.imported.fidelity, bodies(trace)) == ("exact", [request(2), request(4)])
    assert not [*(project.root / ".dejarun/ingest").iterdir()]


@pytest.mark.parametrize(("pause", "fidelity"), [(0, "exact"), (backlog.KEPT, "rebuilt")])
def test_an_idle_run_is_written_and_what_comes_later_joins_it(project, pause, fidelity):
    receiver, (first, *rest) = Receiver(project), spans(error="it crashed")
    receiver.send(first)
    receiver.wait(backlog.IDLE)
    assert bodies(stored(project)[0]) == [request(2)]
    receiver.wait(pause)
    receiver.send(*rest)
    receiver.wait(backlog.AFTER_ROOT)
    (trace,) = stored(project)
    assert (trace.header.imported.fidelity, trace.reason) == (fidelity, "it crashed")
    assert bodies(trace) == [request(2), request(4)]


@pytest.mark.parametrize(("cut", "fidelity"), [(3, "exact"), (2, "rebuilt")])
def test_what_was_acknowledged_survives_a_restart_redacted(project, cut, fidelity):
    told = {"role": "user", "content": "I am ann@shop.example, and use hunter2-horse"}
    messages = [
        MESSAGES[0],
        told,
        MESSAGES[2],
        MESSAGES[3] | {"content": '{"password": "hunter2-horse"}'},
    ]
    items, receiver = spans(messages=[*messages, MESSAGES[4]]), Receiver(project)
    assert [receiver.send(each) for each in items[:cut]] == [200] * cut
    assert b"I am user1@redacted.example" in on_disk(project)
    assert b"hunter2" not in on_disk(project) and b"ann@shop" not in on_disk(project)
    receiver = Receiver(project)
    receiver.send(*items[cut:])
    receiver.wait(backlog.AFTER_ROOT)
    (trace,) = stored(project)
    assert (trace.header.imported.fidelity, len(bodies(trace))) == (fidelity, 2)
    assert bodies(trace)[0]["messages"][1]["content"].startswith("I am user1@redacted.example")


@pytest.mark.parametrize("pause", [0, backlog.IDLE])
def test_the_rest_of_a_run_does_not_show_a_password_that_was_labelled_before_a_restart(
    project, pause
):
    told = {"role": "user", "content": '{"password": "hunter2-horse"}'}
    later = [*MESSAGES[:4], MESSAGES[4] | {"content": "It is refunded, hunter2-horse."}]
    receiver = Receiver(project)
    receiver.send(spans(messages=[MESSAGES[0], told, *MESSAGES[2:]])[0])
    receiver.wait(pause)
    receiver = Receiver(project)
    receiver.send(*spans(error="hunter2-horse was refused", messages=later)[1:])
    assert b"hunter2" not in on_disk(project)
    receiver.wait(backlog.AFTER_ROOT)
    (trace,) = stored(project)
    assert b"hunter2" not in on_disk(project)
    assert (len(bodies(trace)), trace.reason.endswith("-secret was refused")) == (2, True)
    assert bodies(trace)[1]["tools"] == request(4)["tools"]


@pytest.mark.parametrize("pause", [0, backlog.IDLE])
@pytest.mark.parametrize("restarts", [1, 2])
def test_nor_does_it_show_a_passphrase(project, pause, restarts):
    named = {
        "openinference.span.kind": "CHAIN",
        "input.value": {"passphrase": "blue otter at noon"},
    }
    told = [MESSAGES[0], {"role": "user", "content": "Say blue otter at noon"}, *MESSAGES[2:]]
    first, *rest = spans(error="blue otter at noon was refused", messages=told)
    for items in (
        ([span(1, named)], [first], rest) if restarts == 2 else ([span(1, named), first], rest)
    ):
        receiver = Receiver(project)
        receiver.send(*items)
        assert b"otter" not in on_disk(project)
        receiver.wait(pause)
    receiver.wait(backlog.AFTER_ROOT)
    (trace,) = stored(project)
    assert (len(bodies(trace)), trace.status, b"otter" in on_disk(project)) == (2, "failed", False)
    assert any("passphrase" in what for what in trace.header.imported.missing)


def test_a_journal_of_format_1_is_recovered(project):
    sample = Path(__file__).parents[1] / "fixtures" / "ingest-journal-1.jsonl"
    project.write(".dejarun/ingest/684f814861085d28.1.jsonl", sample.read_bytes())
    Receiver(project).wait(backlog.AFTER_ROOT)
    assert bodies(stored(project)[0]) == [request(2), request(4)]


def test_what_cannot_be_taken_gets_the_specifications_answer(project, monkeypatch):
    receiver, body = Receiver(project), lines(otlp(*spans()))
    assert receiver.post(body, token="token-of-the-pages").status_code == 401
    assert receiver.post(body, "text/plain").status_code == 415
    for bad in (b"{", b"[]", b'{"resourceSpans": 3}'):
        assert receiver.post(bad).status_code == 400
    refused = receiver.post(b"\xff\xff", PROTOBUF, signal="logs")
    status = service.ExportTracePartialSuccess.FromString(refused.content)  # its field 2 is alike
    assert (refused.status_code, status.error_message[:15]) == (400, "The body is not")
    partly = receiver.post(lines(otlp({"name": "no ids"}, span(9)))).json()["partialSuccess"]
    assert (partly["rejectedSpans"], "traceId" in partly["errorMessage"]) == ("1", True)
    monkeypatch.setattr(ingest, "MOST_BYTES", len(body) - 1)
    assert receiver.post(body).status_code == 413
    assert receiver.post(gzip.compress(body), coding="gzip").status_code == 413


@pytest.mark.parametrize("web", [{}, {"ingest_token": "${UNSET_TOKEN}"}])
def test_it_is_off_without_a_token(tmp_path, web):
    receiver = Receiver(Project(tmp_path, {"config.yaml": {"web": web}}))
    assert [receiver.post(b"{}", token=t).status_code for t in ("", "${UNSET_TOKEN}")] == [404] * 2


def test_while_traces_cannot_be_stored_the_backlog_fills_and_nothing_is_lost(project, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_BYTES", 8000)
    receiver, other = Receiver(project), lines(otlp(*spans("ab" * 16)))
    blocker = project.write("traces", "a file")
    assert receiver.send(*spans()) == 200
    receiver.wait(backlog.AFTER_ROOT)
    assert [problem.code for problem in receiver.health.problems()] == ["import_failed"]
    full = receiver.post(other)
    assert (full.status_code, full.headers["retry-after"]) == (503, "5")
    blocker.unlink()
    receiver.wait(5)
    assert receiver.post(other).status_code == 200
    receiver.wait(backlog.AFTER_ROOT)
    assert (len(stored(project)), receiver.health.problems()) == (2, [])


def test_a_killed_daemon_loses_nothing_and_the_token_opens_nothing_else(project):
    headers = {"authorization": f"Bearer {TOKEN}", "content-type": JSON}
    with Daemon(project) as daemon:
        url = daemon.sees("started")["url"]
        for path in ("/", "/metrics", "/api/v1/traces"):
            assert daemon.get(path, headers=headers).status_code == 401
        body = lines(otlp(*spans()))
        assert httpx.post(
            f"{url}/v1/traces", content=body, headers=headers, trust_env=False
        ).is_success
    with Daemon(project) as daemon:
        daemon.until(lambda: [trace for trace in stored(project) if trace.end])
    assert bodies(stored(project)[0]) == [request(2), request(4)]
