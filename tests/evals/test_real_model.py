"""Opt in: DEJARUN_TEST_MODEL=SERVE pytest -m real_model -s. See local_model for SERVE."""

import os
import shutil

import httpx
import pytest

import dejarun
from dejarun.trace.storage.folder import TraceFolder
from tests.evals import small_agent
from tests.evals.local_model import free_port, local_model
from tests.support.cli import Project
from tests.support.http import serve

SERVE = os.environ.get("DEJARUN_TEST_MODEL")


@pytest.mark.real_model
@pytest.mark.skipif(not SERVE, reason="set DEJARUN_TEST_MODEL to a script that serves the model")
def test_an_eval_is_seeded_from_a_real_models_own_failure(tmp_path, traces, monkeypatch):
    suite = {"kind": "eval", "agent": "small_agent:answer", "dry_run": True, "concurrency": 1}
    project = Project(tmp_path, {"suites/support.yaml": suite | {"repeat": 2, "seed": {}}})
    shutil.copy(small_agent.__file__, tmp_path)

    with local_model(SERVE, "Q8_0", free_port()) as url:
        monkeypatch.setenv("MODEL_URL", url)
        small_agent.answer("I am customer C-7. What have I ordered?")
        (recorded,) = TraceFolder(traces).list()
        print(f"== Q8_0 recorded a run: {recorded.status}, {recorded.reason}")
        assert recorded.status == "failed"
        again = project.run("run", "support", "--verbose")
    print(f"== Q8_0, seeded from it\n{again.text}")
    assert again.status == 1
    assert "0 pass, 2 fail, 0 inconclusive, 0 error" in again.text

    # The right call is not in a recording of the wrong one, so this read goes live.
    project.write("suites/support.yaml", suite | {"seed": {}, "on_miss": "live", "max_misses": 1})
    with local_model(SERVE, "Q4_0", free_port()) as url:
        monkeypatch.setenv("MODEL_URL", url)
        other = project.run("run", "support", "--verbose")
    print(f"== Q4_0, on the same case\n{other.text}")
    assert other.status == 0


@pytest.mark.real_model
@pytest.mark.skipif(not SERVE, reason="set DEJARUN_TEST_MODEL to a script that serves the model")
def test_a_real_model_takes_a_rebuilt_request_in_both_formats(tmp_path):
    """The recorded request is Gemini's."""
    schema = {"type": "OBJECT", "properties": {"customer_id": {"type": "STRING"}}}
    search = {"name": "search_orders", "args": {"customer_id": "C-1"}}
    found = {"name": "search_orders", "response": {"orders": ["A-1"]}}
    contents = [
        {"role": "user", "parts": [{"text": "I am customer C-1. What have I ordered?"}]},
        {"role": "model", "parts": [{"functionCall": search}]},
        {"role": "user", "parts": [{"functionResponse": found}]},
    ]
    request = {
        "contents": contents,
        "tools": [{"functionDeclarations": [{"name": "search_orders", "parameters": schema}]}],
        "generationConfig": {"temperature": 0, "maxOutputTokens": 24},
    }
    answer = {"candidates": [{"content": {"parts": [{"text": "A-1."}]}}]}
    with serve(lambda _: answer) as gemini, dejarun.record(tmp_path / "run.jsonl"):
        url = f"{gemini.url}/v1beta/models/support:generateContent"
        dejarun.agent(lambda: httpx.post(url, json=request).text)()

    with local_model(SERVE, "Q4_0", free_port()) as url:
        for api in ("openai", "anthropic"):
            case = {"trace": "../run.jsonl", "expect": [{"never_calls": "refund"}]}
            suite = {"kind": "eval", "provider": {"url": url, "api": api, "timeout": "5m"}}
            project = Project(tmp_path, {"suites/a.yaml": suite | {"repeat": 1, "cases": [case]}})
            (result,) = project.run("run", "a", "--json").json()["jobs"]
            print(api, result["cases"][0].get("actions"), result["summary"]["input_tokens"])
            assert result["status"] == "pass" and result["summary"]["output_tokens"] > 0
