import json
import subprocess

import pytest

from tests.support.http import serve

BREAK = 'json={"model": "m-1"', 'json={"model": "m-2"'


@pytest.fixture
def git(desk):
    def run(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.check_output(command, cwd=desk.root, text=True).strip()

    desk.suite("Orders of C-7")
    run("init", "-q")
    return run


@pytest.fixture
def commit(desk, git):
    def run(old="import os", new="import os"):
        desk.edit(old, new)
        git("add", "shop.py")
        git("commit", "-q", "--allow-empty", "-m", f"Write {new}")
        return git("rev-parse", "HEAD")

    return run


def test_it_finds_the_commit_past_one_that_cannot_be_imported(desk, git, commit):
    good = commit()
    commit(), commit("import json", "import jsno"), commit("import jsno", "import json")
    culprit = commit(*BREAK)
    commit()
    desk.edit("Be brief.", "Not committed.")
    before = git("status", "--porcelain"), git("rev-parse", "HEAD"), git("worktree", "list")
    with serve(lambda request: {}) as hook:
        desk.write("config.yaml", {"alerts": [{"type": "webhook", "url": hook.url}]})
        ran = desk.run("bisect", "support", "--good", good, "--json")
        shown = desk.run("bisect", "support", "--good", good, "--case", "support/0.jsonl")
    assert (ran.status, ran.json()["commit"]) == (0, culprit), ran.text
    assert culprit in shown.out
    assert "m-2" in shown.out
    after = git("status", "--porcelain"), git("rev-parse", "HEAD"), git("worktree", "list")
    assert after == before
    assert (hook.requests, desk.model.requests, desk.ran()) == ([], [], [])


def test_a_skipped_commit_just_before_the_failure_leaves_both_in_doubt(desk, commit):
    good, broken = commit(), commit("import json", "import jsno")
    desk.edit(*BREAK)
    failing = commit("import jsno", "import json")
    ran = desk.run("bisect", "support", "--good", good, "--json")
    assert (ran.status, ran.json()["commit"]) == (3, None)
    assert ran.json()["candidates"] == [failing, broken]


def test_ends_that_are_not_good_and_bad_are_explained(desk, commit):
    first = commit()
    commit()
    assert "No case of support fails" in desk.run("bisect", "support", "--good", first).err
    bad = commit(*BREAK)
    commit()
    assert "passes at" in desk.run("bisect", "support", "--good", bad).err
    assert "is no commit" in desk.run("bisect", "support", "--good", "v9").err


def test_each_commit_has_its_own_submodule_or_is_refused(desk, git, commit, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    git("init", "-q", str(library))

    def pin(model):
        (library / "chosen.py").write_text(f"MODEL = '{model}'\n")
        git("-C", str(library), "add", "-A")
        git("-C", str(library), "commit", "-qm", model)
        allowed = "-c", "protocol.file.allow=always", "submodule", "-q"
        git(*allowed, *(("update", "--remote") if model != "m-1" else ("add", str(library), "lib")))
        git("add", "lib")
        return commit()

    desk.edit('json={"model": "m-1"', 'json={"model": __import__("lib.chosen").chosen.MODEL')
    good, _, culprit, _ = pin("m-1"), commit(), pin("m-2"), commit()
    assert desk.run("bisect", "support", "--good", good, "--json").json()["commit"] == culprit
    git("update-index", "--cacheinfo", f"160000,{'1' * 40},lib")
    commit()
    ran = desk.run("bisect", "support", "--good", good)
    assert (ran.status, 'submodule "lib"' in ran.err) == (2, True)


EDITABLE = """
    import importlib.util, os, sys
    class Editable:
        def find_spec(self, name, path=None, target=None):
            if name == "chosen":
                return importlib.util.spec_from_file_location(name, os.environ["CHOSEN"])
    sys.meta_path.append(Editable())
"""


@pytest.mark.parametrize("install", ["editable", "copied"])
def test_a_late_import_is_the_commits_own_or_is_refused(
    desk, git, commit, install, tmp_path_factory
):
    site = tmp_path_factory.mktemp("site")
    desk.edit('json={"model": "m-1"', 'json={"model": __import__("chosen").MODEL')
    commits = []
    for model in ("m-1", "m-2"):
        chosen = desk.write("libs/chosen.py", f"MODEL = '{model}'")
        git("add", "libs")
        commits.append(commit())
    if install == "editable":
        desk.write(site / "sitecustomize.py", EDITABLE)
    else:
        desk.write(site / "chosen.py", chosen.read_text())
        desk.write(site / "chosen-1.dist-info/METADATA", "Name: chosen")
        desk.write(site / "chosen-1.dist-info/RECORD", "chosen.py,,")
        origin = {"url": chosen.parent.as_uri(), "dir_info": {}}
        desk.write(site / "chosen-1.dist-info/direct_url.json", json.dumps(origin))
    env = {"PYTHONPATH": str(site), "CHOSEN": str(chosen)}
    ran = desk.run_process("bisect", "support", "--good", commits[0], env=env)
    if install == "editable":
        assert (ran.status, commits[1] in ran.out) == (0, True), ran.text
    else:
        assert (ran.status, "not that commit's code" in ran.err) == (2, True), ran.text


def test_run_with_no_store_keeps_nothing_and_alerts_nobody(desk):
    desk.suite("Orders of C-7")
    desk.edit(*BREAK)
    with serve(lambda request: {}) as hook:
        desk.write("config.yaml", {"alerts": [{"type": "webhook", "url": hook.url}]})
        before = set(desk.root.rglob("*"))
        assert desk.run("run", "--no-store").status == 1
        assert (set(desk.root.rglob("*")), hook.requests) == (before, [])
        assert desk.run("run").status == 1
        assert len(hook.requests) == 1


def test_a_commit_reads_local_data_that_git_does_not_hold_and_cannot_change_it(desk, commit):
    desk.write("data/faq.txt", b"kept")
    good = commit("import os", "import os\nassert open('data/faq.txt').read() == 'kept'")
    desk.edit("    system = ", "    open('data/faq.txt', 'w')\n    system = ")
    culprit = commit()
    ran = desk.run("bisect", "support", "--good", good)
    assert culprit in ran.out and "the sandbox denied a write" in ran.out, ran.text
    assert (desk.root / "data/faq.txt").read_text() == "kept"
