import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from dejarun.config.schema import schemas
from tests.support.cli import Project

FOLDER = Path(__file__).parents[2] / "schema"
GOOD = {
    "config": """
traces: {dir: traces, retention: 7 days}
redact: {fields: ssn}
alerts:
  - {type: slack, url: "${SLACK_URL}", match: {kind: eval}, report: true}
""",
    "replay": """
kind: replay
agent: shop.agent:answer
x-loose: &loose {mode: loose, max_misses: 2}
concurrency: ${WORKERS:-2}
env:
cases:
  - {name: 404, trace: a.jsonl, <<: *loose}
""",
    "eval": """
kind: eval
agent: shop.agent:answer
cases:
  - trace: a.jsonl
    stubs: [{tool: search, args: {id: 7}, result: []}]
    expect: [{calls: {tool: search}}, {never_calls: refund}, {max_calls: 3}, {says: sorry}]
""",
    "canary": """
alert: {after: 2}
cases:
  - {url: "http://127.0.0.1/", same: "$.currency", ignore: ["$.debug"], timeout: 10s}
""",
}
FILES = {"config": "config.yaml", "canary": "canaries/job.yaml"}


def errors(name, text):
    schema = json.loads(schemas()[f"{name}.json"])
    jsonschema.Draft202012Validator.check_schema(schema)
    return list(jsonschema.Draft202012Validator(schema).iter_errors(yaml.safe_load(text)))


def test_the_published_schemas_are_current():
    published = {file.name: file.read_text(encoding="utf-8") for file in FOLDER.glob("*.json")}
    assert published == schemas(), "Run: python -m dejarun.config.schema schema"


@pytest.mark.parametrize("name", GOOD)
def test_an_editor_takes_what_the_loader_takes_and_marks_unknown_keys(tmp_path, name):
    Project(tmp_path, {FILES.get(name, "suites/job.yaml"): GOOD[name]}).load()
    assert errors(name, GOOD[name]) == []
    assert errors(name, f"{GOOD[name]}schedul: every 5m\n")


@pytest.mark.parametrize("name", GOOD)
def test_any_optional_key_may_have_nothing_after_it(tmp_path, name):
    schema = json.loads(schemas()[f"{name}.json"])
    needed = f"kind: {name}\nagent: a:b\n" if "required" in schema else "# nothing\n"
    optional = [key for key in schema["properties"] if f"{key}:" not in needed]
    nested = {
        "config": "traces: {dir: , retention: }\nalerts: [{type: slack, url: '${U}', match: }]",
        "canary": "cases: [{url: 'http://127.0.0.1/', headers: {A: }, compare: , same: }]",
    }.get(name, "env: {A: }\ncases: [{trace: a, expect: [{max_calls: '${N}'}]}]")
    for text in (needed, needed + "".join(f"{key}:\n" for key in optional), needed + nested):
        Project(tmp_path, {FILES.get(name, "suites/job.yaml"): text}).load()
        assert errors(name, text) == []


def test_the_schemas_are_written_to_a_new_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "dejarun.config.schema", tmp_path / "a/b"], check=True)
    assert {file.name for file in tmp_path.glob("a/b/*")} == set(schemas())
