"""Each container, however it was saved, and what a damaged one gives."""

import csv
import gzip
import io
import json
import random

import pytest

from dejarun.importing import files
from tests.importing.exports import (
    MESSAGES,
    TOOL,
    TRACE,
    answer,
    bodies,
    imported,
    langsmith_runs,
    lines,
    observations,
    otlp,
    protobuf,
    request,
    span,
    spans,
    stored,
)
from tests.support import SHARED, needs_shared
from tests.support.cli import Project
from tests.support.http import serve
from tests.support.model import completion, says

LINES, WHOLE = lines(*map(otlp, spans())), otlp(*spans())


def framed(*messages):
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), sorted({key for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")


def indented(value):
    return json.dumps(value, indent=2).encode()


SAVED = {
    "lines": LINES,
    "root first, twice": lines(*map(otlp, spans()[::-1] * 2)),
    "document": indented(WHOLE),
    "list": indented([*map(otlp, spans())]),
    "documents": b"\n".join(indented(otlp(each)) for each in spans()),
    "not a number": indented(WHOLE | {"cost": float("nan")}),
    "tempo": lines({"batches": [{"instrumentationLibrarySpans": [{"spans": spans()}]}]}),
    "windows": b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n\r\n"),
    "utf-16": LINES.decode().encode("utf-16"),
    "gzip": gzip.compress(LINES),
    "protobuf": protobuf(WHOLE),
    "gzipped protobuf": gzip.compress(b"".join(protobuf(otlp(each)) for each in spans())),
    "collector": framed(*(protobuf(otlp(each)) for each in spans())),
    "langfuse lines": lines(*observations()),
    "langfuse page": indented({"data": observations(), "meta": {}}),
    "langfuse trace": lines({"id": TRACE, "observations": observations()}),
    "langfuse encoded twice": lines(
        *(row | {"input": json.dumps(row.get("input"))} for row in observations())
    ),
    "langfuse csv": as_csv(observations()),
    "langsmith lines": lines(*langsmith_runs()),
    "langsmith page": indented({"items": langsmith_runs()}),
    "chat": lines(request(5) | {"logged_by": "proxy"}),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_format_is_found_and_gives_the_same_run(tmp_path, name):
    (run,) = imported(project := Project(tmp_path), SAVED[name])
    assert (run["status"], run["model_calls"], run["tool_calls"]) == ("ok", 2, ["refund"])
    assert run["fidelity"] == ("rebuilt" if name.startswith("langfuse") else "exact")
    (trace,) = stored(project)
    assert bodies(trace) == [request(2), request(4)]
    tool = trace.calls[1]
    assert (tool.effect, tool.turn, tool.args, tool.result) == (
        "write",
        1,
        {"order": "A"},
        "refunded",
    )
    assert trace.end.result == MESSAGES[-1]["content"]


@pytest.mark.parametrize("is_one_line", [True, False])
def test_long_lines_and_shuffled_runs_come_out_whole(tmp_path, monkeypatch, is_one_line):
    monkeypatch.setattr(files, "_LONG_LINE", 300)
    monkeypatch.setattr(files, "_SHORT_DOCUMENT", 300)
    mixed = [each for n in range(1, 31) for each in spans(f"{n:032x}")]
    random.Random(1).shuffle(mixed)
    content = lines(otlp(*mixed)) if is_one_line else lines(*map(otlp, mixed))
    runs = imported(Project(tmp_path), content)
    assert [(run["fidelity"], run["model_calls"]) for run in runs] == [("exact", 2)] * 30


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: lines(otlp(good))[:300] + b"\n",
        lambda good: lines(otlp(good)).replace(b"step", b"st\xe9p"),
        lambda good: lines(otlp(good | {"startTimeUnixNano": "yesterday"})),
    ],
)
def test_a_bad_record_is_named_by_its_place_and_spoils_only_its_run(tmp_path, damage):
    first, *rest = spans()
    project = Project(tmp_path, {"a": damage(first) + lines(otlp(*rest), otlp(*spans("ab" * 16)))})
    ran = project.run("import", "a", "--json")
    assert (ran.status, ran.err[:4]) == (1, "a:1:")
    spoiled, whole = ran.json()["runs"]
    assert (spoiled["fidelity"], spoiled["missing"]) == ("rebuilt", ["a record at a:1"])
    assert (whole["fidelity"], whole["model_calls"]) == ("exact", 2)


@pytest.mark.parametrize(
    "pack", [lambda *m: indented(list(m)), lambda *m: framed(*map(protobuf, m))]
)
def test_a_file_that_was_cut_off_gives_what_it_holds_and_says_so(tmp_path, pack):
    content = pack(WHOLE, otlp(*spans("ab" * 16)))
    ran = Project(tmp_path, {"a": content[: len(content) * 6 // 10]}).run("import", "a", "--json")
    assert (ran.status, ran.json()["runs"][0]["fidelity"]) == (1, "exact")
    assert "Export it again" in ran.err


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "empty"),
        (b"[]", "empty"),
        (b"some notes\n", "no traces that dejarun knows"),
        (b'{"colour": "red"}', "no traces that dejarun knows"),
        (b"PAR1....", "Parquet"),
        (b"PK\x03\x04....", "zip"),
        (b"\x28\xb5\x2f\xfd....", "zstd -d"),
        (gzip.compress(LINES)[:60], "cut off"),
        (lines(otlp(span(9))), "1 trace with no model, tool or agent span"),
    ],
)
def test_a_file_with_no_run_says_why(tmp_path, content, said):
    ran = Project(tmp_path, {"a": content}).run("import", "a")
    assert (ran.status, said in ran.text) == (2, True), ran.text


def test_a_folder_is_read_whole_with_no_configuration(tmp_path):
    parts = {f"in/{n}/part": lines(otlp(each)) for n, each in enumerate(spans())}
    project = Project(tmp_path, parts | {"in/README": "Exported in May."})
    project.config.unlink()
    ran = project.run("import", "in", "--agent", "returns")
    assert (ran.status, "Passed over in/README" in ran.err) == (0, True)
    (trace,) = stored(project)
    assert (trace.header.agent, trace.header.imported.fidelity) == ("returns", "exact")


@needs_shared
def test_public_exports_hold_what_their_labels_say(tmp_path):
    folder = SHARED / "data/exports/public"
    for n, (name, labels) in enumerate(
        json.loads((folder / "expected.json").read_text())["files"].items()
    ):
        runs = imported(Project(tmp_path / str(n)), (folder / name).read_bytes())
        assert {
            "runs": len(runs),
            "model_calls": sum(run["model_calls"] for run in runs),
            "tool_calls": [tool for run in runs for tool in run["tool_calls"]],
            "failed_runs": sum(run["status"] == "failed" for run in runs),
            "note": labels["note"],
        } == labels, name


def received_by_a_provider(project):
    """The requests of a direct eval with a case for each turn, in order of length."""
    (trace,) = stored(project)
    expect = [{"never_says": "sorry"}]
    cases = [
        {"name": f"turn-{n}", "trace": trace.source, "from_turn": n, "expect": expect}
        for n in (1, 2, 3)
    ]
    with serve(lambda request: completion(says("Hello."))) as provider:
        suite = {"kind": "eval", "provider": {"url": f"{provider.url}/v1"}, "cases": cases}
        project.write("suites/model.yaml", suite | {"repeat": 1})
        ran = project.run("run", "model")
    assert ran.status == 0, ran.text
    return [request.json for request in sorted(provider.requests, key=lambda r: len(r.body))]


@needs_shared
def test_real_instrumentations_are_exact_only_if_they_hold_what_was_sent(tmp_path):
    exact = ("doubled", "langsmith.", "langsmith-runs", "openinference")
    for path in sorted((SHARED / "data/exports/generated").glob("*.jsonl")):
        (run,) = imported(project := Project(tmp_path / path.name), path.read_bytes())
        sent = [*map(json.loads, path.with_suffix(".jsonl.sent").read_text().splitlines())]
        assert (run["model_calls"], run["tool_calls"]) == (3, ["search_orders", "refund"]), path
        assert (run["status"] == "failed") == ("fail" in path.name), path
        is_exact = run["fidelity"] == "exact"
        assert is_exact == path.name.startswith(exact) == (not run["missing"]), path
        assert (run["fidelity"] == "unusable") == ("default" in path.name or "trunc" in path.name)
        if is_exact:
            assert received_by_a_provider(project) == sent, path


ASKED = {"model": "m-1", "messages": MESSAGES[:2], "tools": [TOOL]}
PARSED = {"function": {"name": "refund", "arguments": {"order": "A"}}}
FOR_TRAINING = [*MESSAGES[:2], MESSAGES[2] | {"tool_calls": [PARSED]}, *MESSAGES[3:]]
GENERATION = {"traceId": "t", "id": "g", "type": "GENERATION", "name": "OpenAI-generation"}
ANSWERED = GENERATION | {"input": ASKED, "output": MESSAGES[2], "startTime": "2026-01-01T00:00:05"}
REFUSED = GENERATION | {"id": "f", "input": ASKED, "level": "ERROR", "endTime": "2026-01-01"}


@pytest.mark.parametrize(
    ("rows", "agent", "fidelity"),
    [
        ([MESSAGES], "chat", "rebuilt"),
        ([ASKED | {"response": answer(2)}], "chat", "exact"),
        ([ASKED | {"messages": FOR_TRAINING}], "chat", "rebuilt"),
        ([{"id": "t", "name": "help", "observations": [ANSWERED]}], "help", "rebuilt"),
        ([ANSWERED, {"id": "t", "name": "help", "timestamp": "", "tags": []}], "help", "rebuilt"),
        ([REFUSED, ANSWERED | {"traceName": "help"}], "help", "rebuilt"),
    ],
)
def test_other_shapes_of_chats_and_of_langfuse_traces(tmp_path, rows, agent, fidelity):
    (run,) = imported(Project(tmp_path), lines(*rows))
    found = [run[key] for key in ("agent", "fidelity", "status", "tool_calls")]
    assert found == [agent, fidelity, "ok", ["refund"]]


def test_langsmiths_runs_as_csv(tmp_path):
    row = ["a", "a", "llm", json.dumps(ASKED), json.dumps(answer(2))]
    csv.writer(text := io.StringIO()).writerows(
        [["id", "trace_id", "run_type", "inputs", "outputs"], row]
    )
    (run,) = imported(Project(tmp_path), text.getvalue().encode())
    assert (run["fidelity"], run["tool_calls"]) == ("exact", ["refund"])
