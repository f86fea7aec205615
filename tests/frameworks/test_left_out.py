"""Telemetry, an SDK's token requests and `ignore_http` are no part of a run."""

import httpx
import pytest
from anthropic import Anthropic, WorkloadIdentityCredentials

import dejarun
from dejarun.boundary.activate import activate
from dejarun.boundary.modes.trial import TrialMode
from dejarun.net import left_out
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.runs import diverges, recorded

CLIENT = httpx.Client(verify=False)
TOKEN = "tok-9f8e7d6c5b4a39281706"


@pytest.fixture
def server():
    with serve(lambda request: {}) as server:
        yield server


@pytest.mark.parametrize(
    ("target", "headers"),
    [
        ("/v1/traces", {"content-type": "application/x-protobuf"}),
        ("/own/path", {"user-agent": "OTel-OTLP-Exporter-Python/1.45"}),
        ("/v1/metrics", {"user-agent": "logfire/6.2"}),
        ("/api/42/envelope/", {"x-sentry-auth": "Sentry sentry_key=dummy"}),
        ("/api/public/ingestion", {"authorization": "Basic ZHVtbXk6ZHVtbXk="}),
        ("/runs/multipart", {"user-agent": "langsmith-py/0.18"}),
        ("/v1/traces/ingest", {"openai-beta": "traces=v1"}),
    ],
)
def test_an_export_is_sent_while_recording_and_from_no_replay(path, server, target, headers):
    def export():
        CLIENT.post(server.url + target, headers=headers).raise_for_status()

    recorded(path, export)
    trace = read_trace(path)
    assert trace.calls == [] and "telemetry" in str(trace.header.ignored)
    with dejarun.replay(path):
        export()
    with activate(TrialMode(trace, dry_run=False)):
        export()
    assert len(server.requests) == 1


@pytest.mark.parametrize("target", ["/v1/logs", "/runs", "/api/4/store", "/oauth/token"])
def test_the_agents_own_request_to_a_like_path_is_a_call(path, server, target):
    recorded(path, CLIENT.post, server.url + target, data={"grant_type": "client_credentials"})
    assert [call.effect for call in read_trace(path).calls] == ["write"]


@pytest.mark.parametrize(
    ("pattern", "is_named"),
    [
        ("127.0.0.1", True),
        ("127.0.*/stats/*", True),
        ("http://127.0.0.1/stats/", True),
        ("/stats", True),
        ("*/stats/p*", True),
        ("127.0.0.1:1", False),
        ("/stat", False),
        ("127.0.0", False),
    ],
)
def test_ignore_http_names_more(path, server, pattern, is_named):
    target = "/stats/push?n=1"
    dejarun.configure(ignore_http=[pattern])
    recorded(path, CLIENT.post, server.url + target)
    trace = read_trace(path)
    assert (not trace.calls) == is_named and f"http: {pattern}" in trace.header.ignored
    with dejarun.replay(path, dry_run=True):
        CLIENT.post(server.url + target).raise_for_status()
    assert len(server.requests) == 1


@pytest.mark.parametrize("pattern", ["*", "", "https://", "a.test/x?y=1", "a b", "ftp://a.test"])
def test_a_pattern_that_names_all_or_nothing_is_refused(server, pattern):
    with pytest.raises(dejarun.ConfigError, match="ignore_http"):
        dejarun.configure(ignore_http=[pattern])


def test_a_trace_from_before_a_pattern_was_added_replays(path, server):
    recorded(path, CLIENT.post, f"{server.url}/stats")
    with diverges(path, "call_not_made"):
        pass
    dejarun.configure(ignore_http="/stats")
    with dejarun.replay(path):
        pass


def federation(request):
    if "oauth/token" in request.path:
        return {"access_token": TOKEN, "token_type": "Bearer", "expires_in": 3600}
    if request.headers.get("authorization") != f"Bearer {TOKEN}":
        return Response({"error": {"message": "invalid bearer token"}}, 401)
    return {"role": "assistant", "content": [{"type": "text", "text": "Hello."}]}


def federated(server):
    credentials = WorkloadIdentityCredentials(
        identity_token_provider=lambda: "dummy", federation_rule_id="fdrl_1", organization_id="org"
    )
    client = Anthropic(credentials=credentials, base_url=server.url)
    asked = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    return lambda: client.messages.create(**asked).content[0].text


@pytest.mark.parametrize("is_old_trace", [False, True])
def test_a_replay_gets_no_token_and_a_trial_a_real_one(path, server, monkeypatch, is_old_trace):
    server.handler = federation
    with monkeypatch.context() as patched:
        if is_old_trace:
            patched.setattr(left_out, "is_fetching_credentials", bool)
        recorded(path, federated(server))
    assert len(read_trace(path).calls) == 1 + is_old_trace and TOKEN not in path.read_text()
    ask = federated(server)
    with dejarun.replay(path):
        assert ask() == "Hello."
    assert len(server.requests) == 2
    with activate(TrialMode(read_trace(path), dry_run=False)):
        assert ask() == "Hello."
    assert len(server.requests) == 4
