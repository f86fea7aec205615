"""Each effect outside a tool, from each entry point, is checked in the world against the docs."""

import json
import subprocess
from functools import partial

import pytest

from tests.support.effects import EFFECTS, documented, needs_sandbox, world_of
from tests.support.http import Response, serve

DENIED = "the sandbox denied"


@pytest.fixture(scope="module")
def shared_world(tmp_path_factory):
    with world_of(tmp_path_factory.mktemp("effects"), list(EFFECTS)) as world:
        yield world


@pytest.fixture
def world(shared_world):
    shared_world.take_effects()
    return shared_world


def outcomes(world, told):
    """What became of each effect, in the words of the table. `told` has each one's findings."""
    happened = world.take_effects()
    words = {(False, True): "stopped", (True, False): "unseen"}
    return {
        effect: words.get((effect in happened, DENIED in text and EFFECTS[effect][1] in text), text)
        for effect, text in told.items()
    }


@needs_sandbox
@pytest.mark.parametrize(
    ("command", "kind"), [("run", "replay"), ("run", "eval"), ("refresh", "replay")]
)
def test_a_suite_stops_each_effect_and_names_it(world, command, kind):
    world.suite(kind, EFFECTS)
    ran = world.run(command, "s", "--json")
    cases = ran.json()["jobs" if command == "run" else "suites"][0]["cases"]
    told = {case["name"]: json.dumps(case["findings"]).replace('\\"', '"') for case in cases}
    assert outcomes(world, told) == documented("Sandbox")
    assert ran.status != 0
    assert "cause: code" not in ran.out


def replay(world):
    world.suite("replay", ["all"])
    return world.run_process("replay", "suites/all.jsonl")


def promote(world):
    world.suite("replay", ["file"])
    return world.run("promote", "suites/all.jsonl", "--suite", "s")


def compare(world):
    world.suite("eval", ["all"])
    return world.run("compare", "s", "--b", "model=other", "--max-trials", "4")


def bisect(world):
    def commit(agent):
        world.write("agent.py", agent.encode())
        for words in (["init", "-q"], ["add", "agent.py"], ["commit", "-qm", "Change"]):
            who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
            subprocess.run(["git", *who, *words], cwd=world.root, check=True)

    agent = (world.root / "agent.py").read_text()
    commit(agent.replace("    attempt(effects)\n", ""))
    commit(agent)
    world.suite("replay", ["all"])
    return world.run("bisect", "s", "--good", "HEAD~")


def canary_impact(world):
    parcel = {"id": 7, "eta": "Friday"}
    with serve(
        lambda asked: Response("", 404) if "robots" in asked.path else Response(parcel)
    ) as shop:
        world.env["SHOP"] = shop.url
        world.write(
            "tracking.py", "import agent, dejarun\nask = dejarun.agent(lambda: agent.track())"
        )
        world.python(
            "import dejarun, tracking\nwith dejarun.record('suites/t.jsonl'): tracking.ask()"
        )
        env = world.env | {"IN_TOOL": " ".join(EFFECTS)}
        world.suite("replay", ["t"], agent="tracking:ask", env=env)
        world.run("canary", "add", f"{shop.url}/parcel", "--job", "shop", "--name", "parcel")
        del parcel["eta"]
        return world.run("run", "shop", "--case", "parcel", "-v")


@needs_sandbox
@pytest.mark.parametrize("entry", [replay, promote, compare, bisect, canary_impact])
def test_every_other_command_stops_them_all_and_says_so(world, entry):
    ran = entry(world)
    assert world.take_effects() == set()
    assert DENIED in ran.text


IN_PROCESS = """
    import json, sys, agent, dejarun
    told = {}
    for effect in sys.argv[2:]:
        allowed = {"allow_commands": "bash"}
        try:
            if sys.argv[1] == "replay":
                with dejarun.replay(f"suites/{effect}.jsonl", **allowed):
                    agent.answer(effect)
            else:
                with dejarun.record("dry.jsonl", dry_run=True, **allowed):
                    agent.answer(effect)
                with dejarun.replay("dry.jsonl"):  # the recording is spoiled by a denial
                    agent.answer("")
        except dejarun.DejarunError as error:
            told[effect] = str(error) if "denied" in str(error) else ""
    print(json.dumps(told))
"""


@pytest.mark.parametrize("block", ["replay", "dry run"])
def test_the_guard_alone_stops_what_python_does(world, block):
    told = dict.fromkeys(EFFECTS, "") | json.loads(world.python(IN_PROCESS, block, *EFFECTS))
    assert outcomes(world, told) == documented("Guard alone")


@pytest.mark.parametrize("kind", ["replay", "eval"])
def test_a_provider_is_never_asked_to_run_its_own_tools(tmp_path, kind):
    with world_of(tmp_path, ["provider"]) as world:
        world.suite(kind, ["provider"])
        ran = world.run("run", "s")
        assert (world.take_effects(), ran.status == 0) == (set(), kind == "replay")


@pytest.mark.parametrize(
    "command",
    [["run", "s"], ["refresh", "s"], ["replay", "suites/file.jsonl"]],
    ids=lambda words: words[0],
)
def test_opting_out_makes_the_write_real_and_the_result_says_so(world, command):
    world.suite("replay", ["file"], sandbox=False)
    ran = world.run_process(*command)
    assert (ran.status, world.take_effects()) == (0, {"file"})
    assert "sandbox_unavailable" in ran.text and "the sandbox is off" in ran.text


@pytest.mark.parametrize("entry", [promote, compare, canary_impact])
def test_the_other_commands_say_when_the_sandbox_is_off(tmp_path, entry):
    with world_of(tmp_path, ["file"]) as world:
        world.suite = partial(world.suite, sandbox=False)
        assert "the sandbox is off" in entry(world).text
