import asyncio
import json

import httpx
import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.redaction.test_personal import greet
from tests.support import REPO, everyday_agent, sample_agent, tables_agent, wider_agent
from tests.support.cli import Project
from tests.support.http import serve
from tests.support.runs import python, recorded, replayed

SAMPLE = (REPO / "tests/fixtures/trace-1.jsonl").read_text()
LINES = SAMPLE.splitlines(keepends=True)

SAVED = {
    "as recorded": SAMPLE.encode(),
    "byte-order mark": SAMPLE.encode("utf-8-sig"),
    "UTF-16": SAMPLE.encode("utf-16"),
    "UTF-16 without a mark": SAMPLE.encode("utf-16-be"),
    "CRLF": SAMPLE.replace("\n", "\r\n").encode(),
    "UTF-16 with CRLF": SAMPLE.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": ("\n" + SAMPLE.replace("\n", "\n  \n")).encode(),
    "no last line end": SAMPLE.rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_of_format_1_replays_and_is_marked_however_it_was_saved(traces, form):
    traces.mkdir()
    path = traces / "réponse 1.jsonl"
    path.write_bytes(SAVED[form])
    dejarun.mark(read_trace(path).header.id, "again")
    trace = read_trace(path)
    assert (trace.tags, len(trace.calls)) == ({"ticket": "7"}, 8)
    assert [(mark.reason, mark.call) for mark in trace.marks] == [
        ("refunded too much", 8),
        ("again", None),
    ]
    answer = replayed(path, sample_agent.answer, dry_run=True)
    assert answer == "remboursé to user1@redacted.example: 9.90 of January"


def without(part):
    return "".join(line for line in LINES if part not in line)


REFUSED = {
    "empty": ("", r"run.jsonl:1: the trace is empty"),
    "not a trace": ('{"role": "user"}\n', r":1: this is not a trace"),
    "newer": (SAMPLE.replace('"format":1', '"format":99'), r"format 99.*Upgrade dejarun"),
    "large file storage": ("version https://git-lfs.example/v1\n", r"git lfs pull"),
    "merge conflict": ("".join([*LINES[:3], "<<<<<<< HEAD\n", *LINES[3:]]), r":4: .*Restore"),
    "two runs": (SAMPLE * 2, rf":{len(LINES) + 1}: .*one run"),
    "a lost message": (without('"message","id":0'), r"message 0 is missing"),
    "a lost call": (without('"name":"history"'), r"incomplete \(it holds 7 calls of 8"),
    "no end": (without('"type":"end"'), r"incomplete .*no end line"),
    "torn": ("".join(LINES[:5])[:-9], r"incomplete \(line 5 is cut off"),
    "a comma after the last line": (SAMPLE.rstrip() + ",", rf":{len(LINES)}: .*Restore"),
    "an id of two lines": (SAMPLE.replace('"id":"', '"id":"\\npass ', 1), r':1: "id" holds'),
    "too deep": (LINES[0] + '{"type":"message","id":0,"value":' + "[" * 10**5, r":2: .*too deeply"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_trace_is_refused_with_its_place_and_left_as_it_is(path, fault):
    text, message = REFUSED[fault]
    path.write_text(text)
    with pytest.raises(dejarun.TraceError, match=message):
        replayed(path, sample_agent.answer, dry_run=True)
    assert path.read_text() == text


def test_a_missing_trace_is_named(path):
    with pytest.raises(dejarun.TraceError, match=r"run\.jsonl: there is no such trace"):
        replayed(path, int)


def test_a_trace_in_another_code_page_is_refused_at_its_line(path):
    path.write_bytes(SAMPLE.encode("cp1252"))
    number = next(number for number, line in enumerate(LINES, 1) if "é" in line)
    with pytest.raises(dejarun.TraceError, match=rf":{number}: .*Save the file as UTF-8"):
        replayed(path, sample_agent.answer, dry_run=True)


@pytest.mark.parametrize("command", [["run"], ["refresh", "s", "--accept"]])
def test_a_suite_neither_passes_nor_rewrites_a_trace_in_another_code_page(tmp_path, command):
    suite = {"kind": "replay", "agent": "a:answer", "cases": [{"trace": "run.jsonl"}]}
    saved = SAMPLE.encode("cp1252")
    project = Project(tmp_path, {"suites/s.yaml": suite, "suites/run.jsonl": saved})
    project.write("a.py", "def answer(): ...")
    said = project.run(*command).text
    assert f"run.jsonl:{saved[: saved.index(0xE9)].count(10) + 1}: " in said
    assert "Save the file as UTF-8" in said
    assert (tmp_path / "suites/run.jsonl").read_bytes() == saved


def test_a_trace_that_ends_inside_a_character_is_torn_and_can_be_marked(traces):
    traces.mkdir()
    path, whole = traces / "run.jsonl", SAMPLE.encode()
    path.write_bytes(whole[: whole.index("é".encode()) + 1])
    for reason in ("tué", "again"):
        dejarun.mark(read_trace(path).header.id, reason)
    trace = read_trace(path)
    assert (trace.problem.endswith("is cut off"), len(trace.marks)) == (True, 2)


def asks(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return json.dumps({"choices": [{"message": {"tool_calls": [call]}}]})


DEEP = "[" * 800 + "]" * 800
ODD_JSON = {
    "surrogate": r'{"a":"\ud83d"}',
    "NaN": "[NaN]",
    "deep": DEEP,
    "a model's name": r'{"model":"\ud83d","choices":[{"message":{"content":"\ud83d"}}]}',
    "arguments": asks(r'{"\ud83d":NaN}'),
    "deep arguments": asks(DEEP),
}


@pytest.mark.parametrize("form", ODD_JSON)
def test_json_that_only_a_lenient_parser_takes_is_recorded_shown_and_compared(tmp_path, path, form):
    def agent(url):
        httpx.get(url, verify=False)
        asked = {"messages": [{"role": "user"}]}
        httpx.post(f"{url}/v1/chat/completions", json=asked, verify=False)

    with serve(lambda request: ODD_JSON[form]) as server:
        recorded(path, agent, server.url)
    assert read_trace(path).problem is None
    assert Project(tmp_path).run("traces", "show", "--full", path).status == 0
    assert "The runs are the same" in Project(tmp_path).run("traces", "diff", path, path).out


def test_text_from_a_trace_cannot_pass_for_a_replays_verdict(tmp_path, path):
    agent = """
        import dejarun

        @dejarun.tool(effect="read")
        def look():
            raise ValueError("no\\npass  forged")

        @dejarun.agent()
        def answer():
            look()
    """
    project = Project(tmp_path, {"a.py": agent})
    python("import a, dejarun\nwith dejarun.record('run.jsonl'): a.answer()", cwd=tmp_path)
    whole = path.read_text()
    for text in (whole, whole.replace('"status":', '"incomplete":"\\npass  forged","status":')):
        path.write_text(text)
        said = project.run_process("replay", path, "--agent", "a:answer").text
        assert "pass  forged" in said and "\npass  forged" not in said


def download(*_):
    with httpx.stream("GET", "http://127.0.0.1:9", verify=False) as response:
        return b"".join(response.iter_raw())


AGENTS = {
    "sample": sample_agent.answer,
    "wider": wider_agent.answer,
    "everyday": everyday_agent.answer,
    "tables": lambda key: asyncio.run(tables_agent.answer(key)),
    None: download,
}
STORED = sorted((REPO / "tests/fixtures").glob("trace-*.jsonl"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.stem)
def test_every_stored_sample_replays(stored):
    agent = greet if stored.stem == "trace-3-personal" else AGENTS[read_trace(stored).header.agent]
    assert replayed(stored, agent, dry_run=True)


def test_format_3_tells_instances_apart_and_lists_unseen_connections(monkeypatch):
    stored = REPO / "tests/fixtures/trace-3.jsonl"
    trace = read_trace(stored)
    assert (trace.unfinished, trace.end.unseen[0][:10]) == ([], "localhost:")
    replayed(stored, AGENTS["tables"], dry_run=True)  # an instance is known from its first call
    monkeypatch.setattr(tables_agent, "orders", tables_agent.Table("users"))
    with pytest.raises(dejarun.Divergence, match="on another instance"):
        replayed(stored, AGENTS["tables"], dry_run=True)
