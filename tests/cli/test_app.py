import re
import subprocess
import sys
from importlib.metadata import version

import typer

from dejarun.cli import COMMANDS, load, root
from tests.support import REPO
from tests.support.cli import Project


def test_version(tmp_path):
    ran = Project(tmp_path).run("--version")
    assert (ran.status, ran.out) == (0, f"dejarun {version('dejarun')}\n")


def flags_by_command(group=None, name=""):
    group = group or typer.main.get_command(root)
    spellings = (flag for each in group.params for flag in [*each.opts, *each.secondary_opts])
    found = {name: {flag for flag in spellings if flag.startswith("--")}}
    below = getattr(group, "commands", {}) if name else {word: load(word) for word in COMMANDS}
    for word, command in below.items():
        found |= flags_by_command(command, f"{name} {word}".strip())
    return found


MANUAL = "\n".join(page.read_text() for page in [REPO / "README.md", *REPO.glob("docs/**/*.md")])


def test_the_manual_names_every_flag():
    named = set(re.findall(r"--[\w-]+", MANUAL))
    flags = flags_by_command().items()
    assert [f"{name} {flag}" for name, own in flags for flag in own - named] == []


def test_every_command_in_the_manual_exists_with_its_flags():
    known, wrong = flags_by_command(), []
    shown = re.findall(r"(?:^|^\$ |`)dejarun ([a-z][^`\n#|]*)", MANUAL, re.M)
    for line in shown:
        words = line.split()
        name = next(filter(known.__contains__, [" ".join(words[:2]), words[0]]), None)
        if name:
            wrong += [line for flag in re.findall(r" (--[\w-]+)", line) if flag not in known[name]]
        elif f"`dejarun {words[0]}" in MANUAL:  # else it is a sentence that starts a line
            wrong.append(line)
    assert (len(shown) > 50, wrong) == (True, [])


def test_help_imports_nothing_slow():
    slow = {"pydantic", "sqlalchemy", "httpx", "yaml", "rich", "apscheduler", "jinja2", "starlette"}
    script = (
        "import sys, dejarun.cli\ntry: dejarun.cli.main(['--help'])\nfinally: print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Commands:" in done.stdout) == (0, True)
    assert slow.isdisjoint(done.stdout.splitlines()[-1].split())


def test_a_command_imports_no_other_command(tmp_path):
    script = "import sys, dejarun.cli\ntry: dejarun.cli.main(['run'])\nfinally: print(*sys.modules)"
    where = Project(tmp_path).root
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=where)
    ours = {name for name in done.stdout.split() if name.startswith("dejarun.cli.")}
    assert ours == {"dejarun.cli.app", "dejarun.cli.console", "dejarun.cli.run"}


def test_bad_usage_exits_with_2(tmp_path):
    project = Project(tmp_path)
    for arguments in (["rum"], ["run", "--jsno"], ["run", "--repeat", "0"]):
        ran = project.run(*arguments)
        assert (ran.status, ran.out, "Usage:" in ran.err) == (2, "", True)


def test_another_config_file_is_read(tmp_path):
    project = Project(tmp_path, {"prod/mine.yaml": "zone: UTC"})
    ran = project.run("--config", "prod/mine.yaml", "run")
    assert (ran.status, ran.err) == (
        2,
        'prod/mine.yaml:1: unknown key "zone". Did you mean "timezone"?\n',
    )


def test_a_missing_config_names_init(tmp_path):
    project = Project(tmp_path)
    project.config.unlink()
    ran = project.run("check")
    assert (ran.status, "dejarun init" in ran.err) == (2, True)


def test_a_crash_exits_with_3_and_shows_no_secret(tmp_path, monkeypatch):
    def crash(*arguments):
        raise RuntimeError("no route to http://127.0.0.1/hunter2")

    monkeypatch.setattr("dejarun.jobs.Runner.deliver", crash)
    project = Project(tmp_path, {"config.yaml": "heartbeat: ${URL}"})
    ran = project.run("run", env={"URL": "http://127.0.0.1/hunter2"})
    assert ran.status == 3
    assert ran.err.startswith(
        "dejarun could not finish: RuntimeError: no route to redacted-1-secret\n"
    )
    assert "Traceback" not in ran.err


def test_a_store_that_cannot_be_opened_exits_with_3(tmp_path):
    ran = Project(tmp_path, {".dejarun": "a file"}).run("run")
    assert (ran.status, ".dejarun" in ran.err, "Traceback" in ran.err) == (3, True, False)


def test_output_is_escaped_and_survives_an_ascii_terminal(tmp_path):
    project = Project(tmp_path, {"config.yaml": '"\\e[2Jé": 1'})
    ran = project.run_process("check", env={"PYTHONIOENCODING": "ascii"})
    assert ran.status == 2
    assert r'unknown key "\x1b[2J\xe9"' in ran.err
