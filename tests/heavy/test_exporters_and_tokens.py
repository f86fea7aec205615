"""Real exporters and credential providers, aimed at loopback, are no part of a run."""

import base64
import time
import zlib
from urllib.parse import parse_qs

import boto3
import pytest
import time_machine
from botocore.credentials import AssumeRoleCredentialFetcher, Credentials
from botocore.session import Session
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt
from google.auth.transport.requests import Request
from google.oauth2 import service_account

import dejarun
from dejarun.boundary.activate import activate
from dejarun.boundary.modes.trial import TrialMode
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.runs import diverges, python, recorded

EXPORTERS = {
    "otlp": """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter(URL + "/v1/traces")))
def report():
    provider.get_tracer("t").start_span("s").end()
""",
    "sentry": """
import sentry_sdk
sentry_sdk.init(URL.replace("//", "//dummy@") + "/1", default_integrations=False)
def report():
    sentry_sdk.capture_message("hello")
    sentry_sdk.flush()
""",
    "langsmith": """
import langsmith
client = langsmith.Client(URL, api_key="dummy-key", auto_batch_tracing=False)
def report():
    client.create_run("r", {}, "chain")
""",
    "agents": """
from agents.tracing import processors
exporter = processors.BackendSpanExporter("dummy-key", endpoint=URL + "/ingest")
def report():
    class Item:
        tracing_api_key = None
        def export(self): return {"object": "trace"}
    exporter.export([Item()])
""",
}
PROGRAM = """
import sys, dejarun
URL, PATH = sys.argv[1:]
{}
with dejarun.record(PATH):
    report()
with dejarun.replay(PATH):
    report()
"""


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-key-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret-key")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")


@pytest.mark.parametrize("name", EXPORTERS)
def test_an_exporter_sends_while_recording_and_not_in_a_replay(name, path, monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    with serve(lambda request: {}) as server:
        ran = python(PROGRAM.format(EXPORTERS[name]), server.url, path)
    assert ran.returncode == 0, ran.stderr
    assert [request.method for request in server.requests].count("POST") == 1
    assert read_trace(path).calls == []


def test_a_google_service_account_gets_a_real_token_only_in_a_trial(path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    def agent():
        info = {"client_email": "a@example.com", "private_key": key, "token_uri": f"{url}/token"}
        account = service_account.Credentials.from_service_account_info(info, scopes=["s"])
        account.refresh(Request())
        return account.token

    with serve(lambda request: {"access_token": "real-token", "expires_in": 3600}) as server:
        url = server.url
        assert recorded(path, agent) == "real-token"
        with dejarun.replay(path):
            assert agent() != "real-token"
        with time_machine.travel(1e9), activate(TrialMode(read_trace(path), dry_run=False)):
            assert agent() == "real-token"
    _, in_trial = server.requests
    claims = jwt.decode(parse_qs(in_trial.body.decode())["assertion"][0], verify=False)
    assert abs(claims["iat"] - time.time()) < 3600


def test_an_assumed_aws_role_is_real_only_in_a_trial(path):
    fields = dict.fromkeys(["AccessKeyId", "SecretAccessKey", "SessionToken"], "real")
    fields["Expiration"] = "2099-01-01T00:00:00Z"
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    xml = f"<R><AssumeRoleResult><Credentials>{inner}</Credentials></AssumeRoleResult></R>"

    def agent():
        def create(service, **options):
            return Session().create_client(service, endpoint_url=server.url, **options)

        role = "arn:aws:iam::000000000000:role/dummy"
        fetcher = AssumeRoleCredentialFetcher(create, Credentials("dummy", "dummy"), role)
        return fetcher.fetch_credentials()["token"]

    with serve(lambda request: xml) as server:
        assert recorded(path, agent) == "real"
        with dejarun.replay(path):
            assert agent() != "real"
        with activate(TrialMode(read_trace(path), dry_run=False)):
            assert agent() == "real"
    assert len(server.requests) == 2


def test_boto3_calls_with_one_url_and_body_are_told_apart(path):
    asked = {"TableName": "orders", "Key": {"id": {"S": "1"}}}
    with serve(lambda request: {}) as server:
        table = boto3.client("dynamodb", endpoint_url=server.url)
        recorded(path, table.get_item, **asked)
    with dejarun.replay(path, dry_run=True):
        table.get_item(**asked)
    with diverges(path, "unrecorded_call", dry_run=True):
        table.delete_item(**asked)


def test_a_redacted_s3_object_passes_botocores_checks(path, tmp_path):

    body = b"to mia@customer.org"
    headers = {"x-amz-checksum-crc32": base64.b64encode(zlib.crc32(body).to_bytes(4)).decode()}

    def agent():
        (tmp_path / "a.txt").write_text("invoice")
        s3.upload_file(tmp_path / "a.txt", "bucket", "a.txt")
        return s3.get_object(Bucket="bucket", Key="b.txt")["Body"].read()

    with serve(lambda request: Response(body * (request.method == "GET"), 200, headers)) as server:
        s3 = boto3.client("s3", endpoint_url=server.url)
        assert recorded(path, agent) == body
    assert server.requests[0].body == b"invoice"
    with dejarun.replay(path, dry_run=True):
        assert agent() == b"to user1@redacted.example"
