from xml.etree import ElementTree

import pytest

from dejarun.cli.junit import write_junit
from dejarun.common.results import CaseResult, Finding, JobResult

PASSED = CaseResult("fine", "pass", [])


def written(tmp_path, result):
    write_junit(tmp_path / "out.xml", [(result, 1.0)], [])
    return ElementTree.parse(tmp_path / "out.xml").getroot()


@pytest.mark.parametrize(
    ("status", "element"),
    [("fail", "failure"), ("stale", "failure"), ("error", "error"), ("inconclusive", "error")],
)
def test_only_a_pass_is_green(tmp_path, status, element):
    root = written(tmp_path, JobResult.of("j", "replay", [PASSED, CaseResult("c", status, [])]))
    passed, other = root.iter("testcase")
    assert list(passed) == []
    assert [(child.tag, child.get("type")) for child in other] == [(element, status)]
    assert (root.get("tests"), root.get(f"{element}s"), root[0].get(f"{element}s")) == tuple("211")


@pytest.mark.parametrize(
    "result",
    [
        JobResult.of("j", "eval", [PASSED], [Finding("drift_confirmed", "breaking", "it fell")]),
        JobResult.of("j", "replay", []),
        JobResult.not_run("j", "canary"),
        JobResult("j", "replay", "inconclusive", [], [PASSED]),
    ],
)
def test_a_job_that_did_not_pass_is_red_even_if_no_case_is(tmp_path, result):
    root = written(tmp_path, result)
    assert root.find(".//testcase[@name='(job)']")[0].get("type") == result.status
    assert int(root.get("failures")) + int(root.get("errors")) == 1


def test_hostile_text_leaves_valid_xml(tmp_path):
    text = "\x00\x1b[2J]]></a>&\ud800\uffff"
    case = CaseResult(text, "fail", [Finding("c", "breaking", text, detail=text)])
    [test] = written(tmp_path, JobResult.of(text, "replay", [case])).iter("testcase")
    assert test.get("name") == test[0].get("message") == r"\x00\x1b[2J]]></a>&\ud800\uffff"
