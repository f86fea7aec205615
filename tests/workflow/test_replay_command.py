import subprocess

import pytest

from tests.workflow.desk import NEW_PROMPT, PLEASE_REFUND, days_ago

AGENT = ("--agent", "shop:answer")


def debug(desk, run_id, commands):
    with desk.start("replay", run_id, *AGENT, "--pdb", stdin=subprocess.PIPE) as process:
        out, err = process.communicate(commands, timeout=120)
    return process.returncode, out + err


def test_an_old_run_replays_on_its_own_date_and_runs_no_tool(desk):
    with days_ago(3):
        run_id = desk.in_production(PLEASE_REFUND)
    desk.ran()
    desk.model.requests.clear()
    ran = desk.run_process("replay", run_id[:6], *AGENT)
    assert (ran.status, "add --dry-run" in ran.out) == (1, True)
    ran = desk.run_process("replay", run_id[:6], *AGENT, "--dry-run")
    assert (ran.status, "replayed as recorded (5 calls)" in ran.out) == (0, True)
    assert desk.ran() == desk.model.requests == []


def test_a_suites_trace_needs_no_agent_named(desk):
    (path,) = desk.suite(PLEASE_REFUND)
    assert desk.run_process("replay", path).status == 0
    desk.edit("customer_id: str)", "customer_id: str, page: int = 1)")
    ran = desk.run_process("replay", path)
    assert (ran.status, "is stale" in ran.err) == (1, True)


def test_the_agent_is_found_on_its_suites_pythonpath(desk):
    (path,) = desk.suite(PLEASE_REFUND, env={"PYTHONPATH": "src"})
    (desk.root / "src").mkdir()
    (desk.root / "shop.py").rename(desk.root / "src/shop.py")
    ran = desk.run_process("replay", path)
    assert (ran.status, "replayed as recorded" in ran.out) == (0, True), ran.text


def test_pdb_stops_in_the_agent_at_a_divergence_that_it_would_swallow(desk):
    run_id = desk.in_production()
    desk.edit(
        "            result = tool(**arguments)\n",
        "            try:\n"
        "                result = tool((wrong := 'C-' + '77'))\n"
        "            except Exception:\n"
        "                return 'Sorry.'\n",
    )
    status, text = debug(desk, run_id, "p wrong * 2\ncontinue\n")
    assert status == 1
    assert "answer()" in text
    assert "(Pdb) 'C-77C-77'" in text


def test_pdb_opens_where_a_recorded_failure_is_raised_again(desk):
    desk.edit('return message["content"]', 'return message["text"]')
    with pytest.raises(KeyError):
        desk.answer("Orders of C-7")
    (path,) = desk.root.glob("traces/*.jsonl")
    status, text = debug(desk, path, "p sorted(message)\nquit\n")
    assert (status, "and failed again" in text) == (0, True)
    assert "(Pdb) ['content', 'role']" in text


def test_loose_mode_counts_the_reads_that_go_live(desk):
    run_id = desk.in_production()
    desk.edit("    while True:", "    search_orders('C-9')\n    while True:")
    desk.ran()
    ran = desk.run_process("replay", run_id, *AGENT, "--mode", "loose", "--max-misses", "1")
    assert (ran.status, "with 1 miss" in ran.out, desk.ran()) == (0, True, ["read"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ((), "--agent MODULE:NAME, or --suite NAME"),
        (("--agent", "shop:anwser"), "shop:anwser cannot be imported"),
        (("--agent", "shop"), "Write it as module:name"),
        (("--agent", "shop:PROMPT"), "the agent is a str"),
        ((*AGENT, "--mode", "loose"), "go together"),
    ],
)
def test_bad_usage_is_explained(desk, options, complaint):
    ran = desk.run_process("replay", desk.in_production(), *options)
    assert (ran.status, complaint in ran.err) == (2, True), ran.text


def test_a_script_that_calls_its_agent_at_import_is_told_where_the_call_belongs(desk):
    run_id = desk.in_production()
    (desk.root / "script.py").write_text(f"from shop import answer\nanswer({PLEASE_REFUND!r})\n")
    ran = desk.run_process("replay", run_id, "--agent", "script:answer")
    assert ran.status != 0 and 'if __name__ == "__main__"' in ran.text, ran.text


def test_setup_supplies_an_ignored_argument(desk):
    desk.edit('model="m-1")\ndef answer(question: str)', 'ignore="pool")\ndef ask(question, pool)')
    desk.edit(
        "@dejarun.agent",
        "answer = lambda question: ask(question, object())\n\n\n"
        "def pool_for(question):\n"
        "    ran(question.split()[-1])\n"
        '    yield {"pool": object()}\n\n\n'
        "@dejarun.agent",
    )
    command = ("replay", desk.in_production(), "--agent", "shop:ask")
    desk.ran()
    ran = desk.run_process(*command)
    assert (ran.status, "'pool'" in ran.err, "--setup" in ran.err) == (2, True, True), ran.text
    ran = desk.run_process(*command, "--setup", "shop:pool_for")
    assert (ran.status, desk.ran()) == (0, ["C-7"]), ran.text


def test_a_suite_lends_its_agent_and_settings_to_a_production_trace(desk):
    desk.suite("Orders of C-1", prompt_change="notice")
    run_id = desk.in_production(PLEASE_REFUND)
    desk.edit(*NEW_PROMPT)
    desk.ran()
    assert desk.run_process("replay", run_id, *AGENT, "--dry-run").status == 1
    ran = desk.run_process("replay", run_id, "--suite", "support")
    assert (ran.status, "prompt_changed" in ran.out, desk.ran()) == (0, True, []), ran.text


def test_real_clock_shows_a_prompt_that_holds_the_date(desk):
    with days_ago(3):
        run_id = desk.in_production()
    ran = desk.run_process("replay", run_id, *AGENT, "--real-clock")
    assert (ran.status, "Only a timestamp or UUID differs" in ran.out) == (1, True), ran.text
