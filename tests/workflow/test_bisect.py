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
