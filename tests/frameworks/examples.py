"""The examples in docs/frameworks, as a deployment."""

import asyncio
import atexit
import inspect
import re
import sys
from contextvars import copy_context
from pathlib import Path
from types import ModuleType

from dejarun.trace.reader import read_trace
from tests.support.cli import Project

_PAGES = Path(__file__).parents[2] / "docs" / "frameworks"
_BLOCK = re.compile(r"^```(?:python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# One for the process, as a server has: frameworks keep their connections in globals.
_LOOP = asyncio.Runner(loop_factory=asyncio.new_event_loop)
atexit.register(_LOOP.close)


def files():
    """Each example begins with a comment that names its file."""
    blocks = [text for page in _PAGES.glob("*.md") for text in _BLOCK.findall(page.read_text())]
    return {re.match(r"# (\S+)\n", text)[1]: text for text in blocks}


class Examples(Project):
    def load(self, name, *edits):
        """A fresh copy of an example's module, after replacing each (old, new) in its text."""
        path = self.root / f"{name}.py"
        source = path.read_text()
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        module = sys.modules[name] = ModuleType(name)
        exec(compile(source, path, "exec"), vars(module))
        return module

    def suite(self, name, agent, **keys):
        cases = [{"trace": f"{name}/*.jsonl"}]
        suite = {"kind": "replay", "agent": agent, "dry_run": True, "cases": cases}
        self.write(f"suites/{name}.yaml", suite | keys)

    def trace(self, name):
        return self.root / "suites" / name / "run.jsonl"

    def verdicts(self, job):
        ran = self.run("run", job, "--json")
        assert ran.out, ran.err
        (result,) = ran.json()["jobs"]
        return [(case["status"], *case["findings"]) for case in result["cases"]]


def finish(answer):
    """What an agent of any kind gives in the end."""
    if inspect.isgenerator(answer):
        return "".join(answer)
    if inspect.isawaitable(answer) or inspect.isasyncgen(answer):
        return _LOOP.run(_finish(answer), context=copy_context())
    return answer


async def _finish(answer):
    answer = await answer if inspect.isawaitable(answer) else answer
    answer = getattr(answer, "body_iterator", answer)
    return "".join([chunk async for chunk in answer]) if inspect.isasyncgen(answer) else answer


def outermost(path):
    return [(call.name, call.effect) for call in read_trace(path).calls if not call.parent]
