import shutil
from datetime import UTC, datetime, timedelta

import pytest

import dejarun
from dejarun.jobs import Runner
from dejarun.trace import storage


@pytest.fixture
def recorded(traces):
    @dejarun.agent()
    def answer(question):
        return question

    for question in "abc":
        answer(question)
    return sorted(traces.glob("*.jsonl"))


def prune_in(project, days):
    with Runner(project.load(), lambda: datetime.now(UTC) + timedelta(days=days)) as runner:
        return runner.prune()


def suite_of(trace):
    return {"kind": "replay", "agent": "agent:answer", "cases": [{"trace": str(trace)}]}


def test_what_is_old_goes_but_no_job_s_trace_and_no_stranger_s_file(project, recorded, traces):
    in_suite, in_canary, loose = recorded
    project.write("suites/support.yaml", suite_of(in_suite))
    project.write("canaries/stock.yaml", {"cases": [{"tool": "a:b", "trace": str(in_canary)}]})
    strangers = [project.write(f"{to}/mine.jsonl", "{}") for to in ("traces", ".dejarun/trials")]
    shutil.copy(loose, project.root / ".dejarun/trials")
    project.run("run", "carrier")
    project.run("run", "carrier")

    assert str(prune_in(project, 1)) == "Removed 0 traces, 0 trial traces, 0 reports and 0 results."
    assert str(prune_in(project, 999)) == "Removed 1 trace, 1 trial trace, 0 reports and 1 result."
    assert set(traces.glob("*.jsonl")) == {in_suite, in_canary, strangers[0]}
    assert strangers[1].exists()


def test_no_trace_goes_while_a_variable_hides_which_a_suite_uses(project, recorded):
    project.write("suites/support.yaml", suite_of("${NO_SUCH_FOLDER}/*.jsonl"))
    assert "NO_SUCH_FOLDER" in prune_in(project, 999).problems[0]
    assert all(path.exists() for path in recorded)


def test_a_run_tells_recorders_what_to_keep(project, recorded, traces):
    project.write("suites/support.yaml", suite_of(recorded[0]))
    project.run("run", "carrier")
    storage.open(traces).prune_as_declared(None, datetime.now(UTC) + timedelta(days=999))
    assert list(traces.glob("*.jsonl")) == recorded[:1]


def test_a_run_makes_no_traces_folder(project, traces):
    assert project.run("run").status == 0
    assert not traces.exists()
