import json

import pytest
import yaml

from tests.support.cli import Project
from tests.support.model import calls, chat_model


def bare(folder, files=None):
    project = Project(folder, files)
    project.config.unlink()
    return project


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_new_deployment_checks_clean_passes_and_notices_a_change(tmp_path):
    project = bare(tmp_path)
    assert project.run("init").status == 0
    checked = project.run("check")
    assert (checked.status, checked.err) == (0, "")
    assert project.run("run").status == 0

    agent = tmp_path / "example_agent.py"
    agent.write_text(agent.read_text().replace("refund(order_id):", 'refund("B-2"):'))
    assert project.run("run").status == 1


def test_the_templates_are_valid_jobs(tmp_path):
    project = bare(tmp_path)
    assert project.run("init", "my deployment").status == 0
    for template in tmp_path.rglob("*.yaml.example"):
        template.rename(template.with_suffix(""))
    assert project.run("--config", "my deployment/config.yaml", "check").status == 0
    assert set(Project(tmp_path / "my deployment").load().jobs) == {"example", "nightly", "api"}


def test_an_existing_deployment_is_left_alone(tmp_path):
    project = Project(tmp_path, {"config.yaml": "# mine"})
    before = contents(tmp_path)
    ran = project.run("init")
    assert (ran.status, "already exists" in ran.err) == (2, True)
    assert contents(tmp_path) == before


def test_other_files_are_neither_replaced_nor_run(tmp_path):
    files = {"example_agent.py": "raise SystemExit(9)", "canaries/api.yaml.example": "mine"}
    project = bare(tmp_path, files)
    before = contents(tmp_path)
    assert project.run("init").status == 0
    assert before.items() <= contents(tmp_path).items()
    assert project.run("check").status == 0


def with_export(folder, *agents):
    project = bare(folder)
    tool = {"type": "function", "function": {"name": "track", "parameters": {"type": "object"}}}
    messages = [{"role": "user", "content": "Where is it?"}, calls(("track", {}))]
    for number, agent in enumerate(agents):
        run = {"model": f"m{number}", "messages": messages, "tools": [tool]}
        project.write("export.jsonl", json.dumps(run))
        assert project.run("import", "export.jsonl", "--agent", agent).status == 0
    return project


def test_each_agent_in_the_traces_gets_an_eval_and_a_canary_that_run(tmp_path):
    project = with_export(tmp_path, "support", 'Sales: "EU" #${HOME}')
    with chat_model(lambda body: calls(("track", {}))) as model:
        ran = project.run("init", "--provider", f"{model.url}/v1")
        assert (ran.status, "PROVIDER_API_KEY" in ran.out, "tokens" in ran.out) == (0, True, True)
        assert model.requests == []
        assert project.run("check").status == 0
        evals = [job for job in project.load().jobs.values() if job.kind == "eval"]
        assert [job.spec.seed.agent for job in evals] == ['Sales: "EU" #${HOME}', "support"]
        assert all(job.spec.schedule and job.spec.judge and job.spec.budget.tokens for job in evals)
        keys = {"OPENAI_API_KEY": "meant-for-openai"}
        assert project.run("run", "support-model", env=keys).status == 0
    assert [request.headers.get("authorization") for request in model.requests] == [None] * 3
    assert len(project.load().canary_jobs) == 2
    assert not (tmp_path / "example_agent.py").exists()


@pytest.mark.parametrize("place", ["kept/runs", "../else: where"])
def test_a_new_deployment_reads_the_traces_where_import_put_them(tmp_path, monkeypatch, place):
    monkeypatch.setenv("DEJARUN_TRACES", str(tmp_path / "shop" / place))
    project = with_export(tmp_path / "shop", "support")
    assert project.run("init", "--provider", "http://127.0.0.1:9/v1").status == 0
    monkeypatch.delenv("DEJARUN_TRACES")
    assert len(project.run("traces", "list", "--json").json()["traces"]) == 1
    assert set(project.load().jobs) == {"support-model", "support-tools"}


def test_init_asks_for_a_receiver_and_those_that_it_suggests_hear_of_every_job(tmp_path):
    project = with_export(tmp_path, "support")
    assert "Nobody is alerted" in project.run("init").out

    settings, _, examples = project.config.read_text().partition("# alerts:")
    project.write("config.yaml", settings + "alerts:" + examples.replace("\n# ", "\n"))
    receivers = yaml.safe_load(project.config.read_text())["alerts"]
    assert [("match" in each, each["report"]) for each in receivers] == [(False, True)] * 2

    (tmp_path / "suites/support-model.yaml").unlink()
    again = project.run("init")
    assert ("created" in again.out, "Nobody is alerted" in again.out) == (True, False)


def test_without_a_provider_the_eval_sends_nothing_and_check_says_so(tmp_path):
    project = with_export(tmp_path, "support")
    assert project.run("init").status == 0
    assert "PROVIDER_URL" in project.run("check").err
    (result,) = project.run("run", "support-model", "--json").json()["jobs"]
    assert [finding["code"] for finding in result["findings"]][:1] == ["variable_unset"]


def test_an_existing_deployment_gains_only_what_an_agent_lacks(tmp_path):
    project = with_export(tmp_path, "support", "sales")
    provider = {"url": "http://127.0.0.1:9"}
    mine = {"kind": "eval", "provider": provider, "seed": {"agent": "support"}}
    project.write("config.yaml", "# mine")
    project.write("suites/sales-model.yaml", mine)
    before = contents(tmp_path)
    for _ in range(2):
        assert project.run("init", "--provider", provider["url"]).status == 0
    assert before.items() <= contents(tmp_path).items()
    assert set(project.load().jobs) == {
        "sales-model",
        "sales-model-2",
        "sales-tools",
        "support-tools",
    }


@pytest.mark.parametrize("url", ["127.0.0.1/v1", "http://me:hunter2@127.0.0.1/v1", ""])
def test_a_provider_that_is_no_url_or_holds_a_credential_is_refused(tmp_path, url):
    project = with_export(tmp_path, "support")
    ran = project.run("init", "--provider", url)
    assert (ran.status, "hunter2" in ran.text, project.config.exists()) == (2, False, False)
