from tests.support.cli import Project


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
