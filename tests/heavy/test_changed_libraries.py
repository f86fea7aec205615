"""A library that has renamed a private name on which a hook relies."""

import json
import subprocess
import sys

import pytest

# By package: the names that its hook needs, and those that it can do without.
NAMES = {
    "agents": ("", "_invoke_tool_impl _tool_origin the_func _take_history_window"),
    "aiohttp": ("_request _middlewares _traces _body _wait", "_protocol _reading_paused"),
    "google.adk": ("_ignore_params _get_declaration", ""),
    "httpx": ("", "_decoder"),
    "langchain_core": ("_run _arun", ""),
    "langgraph": ("blobs", "__pregel_runtime __pregel_send"),
    "mcp": ("_tool_output_schemas _dispatcher _listen_routes _cached_fetch", "_write_stream"),
    "openai": ("", "_calculate_retry_timeout"),
    "pydantic_ai": ("call_func", ""),
    "urllib3": ("", "_decoded_buffer _decoder"),
}


@pytest.mark.parametrize("package", NAMES)
def test_the_agent_works_and_a_replay_passes_or_names_the_library(package, path, pytestconfig):
    needed, spare = map(str.split, NAMES[package])
    command = [sys.executable, "-m", "tests.heavy.changed_library", package, path, *needed, *spare]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    outcomes = dict(map(json.loads, ran.stdout.splitlines()))
    assert list(outcomes) == needed + spare, ran.stderr
    for name, found in outcomes.items():
        assert "error" not in found, found["error"]
        if name in needed:
            said = found["problem"] or found["refusal"]
            assert found["refusal"] and "does not fit" in said and name in said
        else:
            assert found == {"problem": None, "refusal": None}, name
