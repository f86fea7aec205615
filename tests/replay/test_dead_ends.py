"""Where a replay cannot go on, it says at once what to do."""

import time
import uuid

import pytest

import dejarun
from tests.support.cli import Project
from tests.support.runs import diverges, python, recorded, replayed

look_up = dejarun.tool(effect="read", name="look_up")(lambda customer: [customer])


def test_the_hint_names_the_ignore_result_that_helps(path):
    def answer():
        return {"text": "Hello.", "steps": [{"id": str(uuid.uuid4())}]}

    recorded(path, dejarun.agent(answer))
    with diverges(path, "outcome_changed") as caught:
        dejarun.agent(answer)()
    assert 'ignore_result=["steps[*].id"]' in str(caught.value)
    assert replayed(path, dejarun.agent(ignore_result=["steps[*].id"])(answer))["text"] == "Hello."
    with diverges(path, "outcome_changed"):
        dejarun.agent(name="answer", ignore_result="steps[*].id")(lambda: answer() | {"text": ""})()


def test_a_retry_does_not_wait_out_its_back_off(path):
    def answer(customer):
        for _ in range(5):
            try:
                return look_up(customer)
            except Exception:
                time.sleep(3600)
        return None

    recorded(path, answer, "C-7")
    with diverges(path, "unrecorded_call") as caught:
        answer("C-8")
    assert 'recorded "C-7", now "C-8"' in str(caught.value)


@pytest.mark.parametrize(("parameters", "status"), [("self", 0), ("self, db", 3)])
def test_a_method_is_named_through_its_class(tmp_path, path, parameters, status):
    source = f"""
        import dejarun

        class Bot:
            def __init__({parameters}):
                self.greeting = "Hello"

            @dejarun.agent
            def answer(self, name):
                return f"{{self.greeting}}, {{name}}."
    """
    project = Project(tmp_path, {"bot.py": source})
    record = "with dejarun.record('run.jsonl'): bot.Bot(*sys.argv[1:]).answer('Ann')"
    python(f"import sys, bot, dejarun\n{record}", *["db"] * bool(status), cwd=tmp_path)
    ran = project.run_process("replay", path, "--agent", "bot:Bot.answer")
    assert bool(ran.status) == bool(status), ran.text
    assert ("as in bot:bot.answer" in ran.text) == bool(status)
