"""The tutorial must print what it shows, and the manual must be complete and well linked."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from dejarun.cli import COMMANDS, load
from dejarun.common.codes import CODES
from tests.support.model import calls, chat_model, says

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [*DOCS.rglob("*.md"), DOCS.parent / "README.md"]
FENCED = re.compile(r"^```.*?^```", re.M | re.S)
SHOWN_ID = "3f9a1c07d2e45b68"
# No longer produced. They stay so that a config which lists one under alert.notices still loads.
RETIRED_CODES = {"unrecorded_effect"}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def model(body):
    messages = body["messages"]
    turn = sum(message["role"] == "tool" for message in messages)
    if turn == 0:
        return calls(("search_orders", {"customer_id": "C-7"}))
    return calls(("refund", {"order_id": "A-1"})) if turn == 1 else says("Order A-1 is refunded.")


def fits(shown, printed):
    """A line of dots stands for any lines, and dots in a line for any text."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in steady(shown).splitlines()
    )
    return re.fullmatch(pattern, steady(printed))


def steady(text):
    text = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|\b[\d.]+m?s$", "TIME", text, flags=re.M)
    return re.sub(r"(?<=\S) +", " ", text)


class Reader:
    def __init__(self, folder, model_url):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if name != "DEJARUN_TRACES"}
        self.env |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "OPENAI_BASE_URL": f"{model_url}/v1",
            "OPENAI_API_KEY": "the-readers-own-key",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "-p dejarun",
        }

    def follow(self, kind, text):
        if kind == "python":
            (self.folder / re.match(r"# (\S+)", text)[1]).write_text(text)
        elif kind == "diff":
            old, new = (line[1:] for line in text.splitlines())
            file = self.folder / "support.py"
            file.write_text(file.read_text().replace(old, new))
        elif kind == "console":
            for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
                self.type(*step.split("\n", 1))

    def with_own_id(self, text):
        for path in self.folder.glob("traces/*.jsonl"):
            run_id = path.suffixes[-2][1:]
            text = text.replace(SHOWN_ID, run_id).replace(f" {SHOWN_ID[:4]}", f" {run_id[:4]}")
        return text

    def type(self, command, shown):
        if exported := re.fullmatch(r"export (\w+)=(\w+)", command):
            self.env[exported[1]] = exported[2]
            return
        command, shown = self.with_own_id(command), self.with_own_id(shown)
        where = {"cwd": self.folder, "env": self.env, "timeout": 120}
        done = subprocess.run(command, shell=True, capture_output=True, text=True, **where)
        assert done.returncode == shown.startswith("fail"), done.stdout + done.stderr
        assert fits(shown, done.stdout), f"$ {command}\n{done.stdout}"


def test_the_tutorial_and_then_the_pytest_page_do_what_they_show(tmp_path):
    with chat_model(model) as server:
        reader = Reader(tmp_path, server.url)
        for block in blocks("tutorial.md"):
            reader.follow(*block)
        assert (tmp_path / "dejarun.xml").exists()
        # Three turns each: the first run, one refresh, and the test's recording.
        keys = [request.headers["authorization"] for request in server.requests]
        assert keys == ["Bearer the-readers-own-key"] * 9

        examples = "".join(text for _, text in blocks("pytest.md"))
        (tmp_path / "tests").mkdir()
        (tmp_path / "tests/test_page.py").write_text(
            f"import pytest\nfrom support import answer\n{examples}"
        )
        reader.type("python -m pytest -q tests --dejarun-record", "...\n2 passed in ...\n")


def test_the_commands_page_lists_every_command():
    def names(commands):
        for name, command in commands.items():
            below = names(command.commands) if hasattr(command, "commands") else [""]
            yield from (f"{name} {each}".strip() for each in below)

    cells = re.findall(r"^\| (\[`[^|]*)", (DOCS / "commands.md").read_text(), re.M)
    listed = re.findall(r"\[`([a-z]+(?: [a-z]+)?)", " ".join(cells))
    assert sorted(listed) == sorted(names({name: load(name) for name in COMMANDS}))


def test_each_finding_code_is_named_by_a_test():
    text = "\n".join(path.read_text() for path in (DOCS.parent / "tests").rglob("test_*.py"))
    assert set(CODES) - RETIRED_CODES - set(re.findall(r"\w+", text)) == set()
    assert set(CODES) >= RETIRED_CODES


def test_the_findings_page_explains_each_code_once():
    named = re.findall(r"`(\w+)`", (DOCS / "findings.md").read_text())
    assert sorted(filter(CODES.__contains__, named)) == sorted(set(CODES) - RETIRED_CODES)


def test_each_key_of_the_schemas_is_named_as_code_by_a_page():
    keys, named = set(), set()

    def collect(node):
        keys.update(node.get("properties", ()))
        return node

    for schema in DOCS.parent.glob("schema/*.json"):
        json.loads(schema.read_text(), object_hook=collect)
    for text in map(Path.read_text, PAGES):
        named.update(re.findall(r"(\w+):", " ".join(FENCED.findall(text))))
        named.update(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", FENCED.sub("", text)))))
    assert (len(keys) > 100, keys - named) == (True, set())


def test_each_relative_link_leads_to_a_file_and_a_heading():
    def prose(page):
        return FENCED.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = [
        (page, page.parent / (path or page.name), anchor)
        for page in [*PAGES, DOCS.parent / "CHANGELOG.md"]
        for path, anchor in re.findall(r'(?:\]\(|src=")(?!\w+:)([^#)"]*)#?([^)"]*)', prose(page))
    ]
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert (len(links) > 100, broken) == (True, [])
