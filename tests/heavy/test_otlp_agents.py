"""Agents with no decorator export to a running daemon, through real instrumentations."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.importing.exports import TOOL, bodies, stored
from tests.support.cli import Project
from tests.support.daemon import Daemon
from tests.support.model import calls, chat_model, completion, says

TOKEN = "token-of-the-exporters"
QUESTIONS = [f"Please refund my {item}." for item in ("kettle", "lamp", "chair", "rug", "clock")]
PYTHON_AGENT = f"""
import sys
from functools import partial

from openai import OpenAI
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
OpenAIInstrumentor().instrument(tracer_provider=provider)
ask = partial(OpenAI().chat.completions.create, model="m-1", tools=[{TOOL}])
for question in sys.argv[1:]:
    with provider.get_tracer("shop").start_as_current_span("support"):
        messages = [dict(role="user", content=question)]
        while (said := ask(messages=messages).choices[0].message).tool_calls:
            result = dict(role="tool", tool_call_id=said.tool_calls[0].id, content="done")
            messages += [said, result]
provider.shutdown()
"""
NODE_PACKAGES = (
    *("ai@6.0.347", "@ai-sdk/openai@3.0.141", "zod@4.6.7", "@opentelemetry/api@1.9.1"),
    *("@opentelemetry/sdk-trace-node@2.12.2", "@opentelemetry/exporter-trace-otlp-http@0.223.3"),
)


def python_agent(folder):
    return [sys.executable, "-c", PYTHON_AGENT]


def node_agent(folder):
    if not shutil.which("npm"):
        pytest.skip("needs Node.js")
    options = ("--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts")
    subprocess.run(["npm", "install", "--prefix", folder, *options, *NODE_PACKAGES], check=True)
    return ["node", shutil.copy(Path(__file__).with_name("node_agent.mjs"), folder)]


def steady(body):
    return (
        says("It is refunded.")
        if body["messages"][-1]["role"] == "tool"
        else calls(("refund", {"order": "A"}))
    )


@pytest.mark.parametrize(("agent", "fidelity"), [(python_agent, "exact"), (node_agent, "rebuilt")])
def test_a_model_that_stops_calling_tools_alerts_with_no_label(tmp_path, agent, fidelity):
    command = agent(tmp_path)
    web = {"listen": "127.0.0.1:0", "ingest_token": TOKEN}
    project = Project(tmp_path, {"config.yaml": {"web": web}})
    with chat_model(steady) as model, Daemon(project) as daemon:
        environment = {
            "PATH": os.environ["PATH"],
            "OPENAI_BASE_URL": f"{model.url}/v1",
            "OPENAI_API_KEY": "unused",
            "OTEL_EXPORTER_OTLP_ENDPOINT": daemon.sees("started")["url"],
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{TOKEN}",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        }
        subprocess.run([*command, *QUESTIONS], env=environment, check=True, timeout=120)
        daemon.until(lambda: sum(bool(trace.end) for trace in stored(project)) == len(QUESTIONS))
        traces, sent = stored(project)[::-1], [request.json for request in model.requests]
        assert {(t.header.agent, t.header.imported.fidelity) for t in traces} == {
            ("support", fidelity)
        }
        assert [bodies(trace)[0] for trace in traces] == sent[::2]

        assert project.run("init", "--provider", f"{model.url}/v1").status == 0

        def alerts_after(nights):
            for _ in range(nights):
                project.run("run", "support-model", env={"PROVIDER_API_KEY": "unused"})
            return project.run("alerts", "list", "--json").json()["alerts"]

        assert alerts_after(3) == []
        model.requests.clear()
        model.handler = lambda request: completion(says("Goodbye."))
        (alert,) = alerts_after(2)
        assert "behaviour_changed" in str(alert)
        assert model.requests and all(request.json in sent for request in model.requests)
