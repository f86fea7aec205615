"""A library that has renamed a private name on which a hook relies."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dejarun.boundary import hooks

# By package: the names that its hook needs, and those that it can do without.
NAMES = {
    "agents": (
        "_get_compaction_snapshot _CompactionSnapshot",
        "_invoke_tool_impl _tool_origin the_func _take_history_window _atomic_replace_items",
    ),
    "aiohttp": ("_request _middlewares _traces _body _wait", "_protocol _reading_paused"),
    "botocore": ("", "_modify_request_before_signing"),
    "google.adk": ("_ignore_params _get_declaration", ""),
    "httpx": ("", "_decoder"),
    "langchain_core": ("_run _arun", ""),
    "langgraph": (
        "blobs transcripts transcript_entries _last_seq",
        "__pregel_runtime __pregel_send __resume__",
    ),
    "mcp": (
        "_tool_output_schemas _dispatcher _listen_routes _cached_fetch _build_session _connect "
        "_connect_transport",
        "_write_stream",
    ),
    "openai": ("", "_calculate_retry_timeout"),
    "pydantic_ai": ("call_func", ""),
    "pydantic_ai.mcp": ("", "_cached_tools _cached_resources _cached_prompts"),
    "urllib3": ("", "_decoded_buffer _decoder"),
}
FIRST_MCP = ("_validate_tool_result _write_stream", "")  # test_versions.py renames these
# Python's own names, a field of MCP's protocol, and a mark without which a hand-off is a write.
NOT_RENAMED = "_asdict _replace _is_protocol _target _map_async _meta __handoff_destination"
# Methods that some releases of ADK and FastMCP lack, and that are hooked only where they exist.
NOT_RENAMED += " _read_tool_list_cache _write_tool_list_cache _parse_call_tool_result"


def test_the_table_has_every_private_name_that_a_hook_uses():
    used, own = set(), {"_client"}  # the end of each MCP transport's name
    for file in Path(hooks.__file__).parent.rglob("[!_]*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                used.add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
                used.update(str(node.value).split("."))
    private = {it for it in used - own if re.fullmatch(r"(?!_dejarun|__\w+__$)_\w+", it)}
    listed = " ".join([*sum(NAMES.values(), FIRST_MCP), NOT_RENAMED]).split()
    assert private.difference(listed) == set()


@pytest.mark.parametrize("package", NAMES)
def test_the_agent_works_and_a_replay_passes_or_names_the_library(package, path):
    check_renaming(package, NAMES[package], path)


def check_renaming(package, names, path):
    needed, spare = map(str.split, names)
    command = [sys.executable, "-m", "tests.heavy.changed_library", package, path, *needed, *spare]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    outcomes = dict(map(json.loads, ran.stdout.splitlines()))
    assert list(outcomes) == needed + spare, ran.stderr
    for name, found in outcomes.items():
        assert "error" not in found, found["error"]
        if name in needed:
            said = found["problem"] or found["refusal"]
            assert found["refusal"] and "does not fit" in said and name in said
        else:
            assert found == {"problem": None, "refusal": None}, name
