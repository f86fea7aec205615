"""An agent that records to an object store, in this process or as a host of its own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import dejarun

AGENT = """
import os, sys
import dejarun

@dejarun.tool(effect="read")
def look_up(question: str) -> str:
    if question == "hang":
        print(dejarun.current_run().id, flush=True)
        sys.stdin.readline()
    return question.upper()

@dejarun.agent(name="answer")
def answer(question: str, **tags) -> str:
    if tags:
        dejarun.tag(**tags)
    look_up(question)
    if question.startswith("fail"):
        dejarun.fail(question)
    return dejarun.current_run().id
"""


@dejarun.agent(name="answer")
def answer(question, **tags):
    """Returns its run's id."""
    if tags:
        dejarun.tag(**tags)
    if question.startswith("fail"):
        dejarun.fail(question)
    return dejarun.current_run().id


def start_host(script, **env):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", AGENT + dedent(script)]
    env = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.Popen(command, env=env, text=True, **pipes)


def run_host(script, **env):
    """The words that it printed, and its log."""
    with start_host(script, **env) as process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out.split(), err


def flush():
    """What a recorder does at exit."""
    from dejarun.trace.storage.spool import finish

    finish()


def spooled():
    return sorted(Path(os.environ["DEJARUN_SPOOL"]).glob("*/2*"))
