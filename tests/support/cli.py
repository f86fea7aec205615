"""Write a deployment into a folder, and run the command line on it."""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import yaml

from tests.support import forked

COMMAND = [sys.executable, "-P", "-m", "dejarun"]


@cache
def _built_once():
    """Typer builds every command anew at each call, which takes longer than running most."""
    from typer.main import get_command

    return cache(get_command)


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def json(self):
        return json.loads(self.out)


class Project:
    """`Project(tmp_path, {"suites/a.yaml": ...}).run("run", "a")`. It starts with a config.yaml."""

    def __init__(self, root, files=None):
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        if not self.config.exists():
            self.write("config.yaml", "")
        for name, content in (files or {}).items():
            self.write(name, content)

    def write(self, name, content):
        """Text is dedented, bytes are written as they are, and anything else becomes YAML."""
        if isinstance(content, str):
            content = dedent(content).lstrip("\n").encode()
        elif not isinstance(content, bytes):
            content = yaml.safe_dump(content, sort_keys=False).encode()
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def load(self):
        from dejarun import config

        with chdir(self.root):
            return config.load()

    def run(self, *arguments, env=None):
        """In this process, from the project's folder."""
        from dejarun.cli import main

        out, err = io.StringIO(), io.StringIO()
        variables = patch.dict(os.environ, env or {})
        commands = patch("typer.main.get_command", _built_once())
        with chdir(self.root), variables, commands, redirect_stdout(out), redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as stop:
                return Ran(stop.code or 0, out.getvalue(), err.getvalue())
        raise AssertionError("main() returned")

    def start(self, *arguments, env=None, **options):
        """As a process, which the caller waits for or ends."""
        return self._start([*COMMAND, *arguments], env, **options)

    def run_process(self, *arguments, env=None, timeout=120):
        return _finished(self.start(*arguments, env=env), timeout)

    def python(self, source, *arguments, env=None):
        """Run the user's own program, which must succeed, and return what it prints."""
        command = [sys.executable, "-c", dedent(source), *arguments]
        ran = _finished(self._start(command, env), 120)
        assert ran.status == 0, ran.text
        return ran.out

    def _start(self, command, env, **options):
        return forked.start(
            list(map(str, command)),
            cwd=self.root,
            env={**os.environ, **(env or {})},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        )


def _finished(process, timeout):
    with process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return Ran(process.returncode, out, err)
