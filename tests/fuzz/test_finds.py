"""What the fuzzer found, and its targets on their seeds so that they keep working."""

import pytest

import dejarun
from dejarun.common.paths import parse_path
from tests.fuzz.targets import SEEDS
from tests.support.runs import recorded


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_each_target_holds_on_its_seeds(target):
    for seed in SEEDS[target]:
        target(seed)


@pytest.mark.parametrize("damaged", ['{"$key:1^":1}', '{"$tuple":5}', '{"$object":"Order"}'])
def test_a_damaged_value_is_refused_with_its_line(tmp_path, damaged):
    path, look_up = tmp_path / "run.jsonl", dejarun.tool(effect="read")(lambda: "sound")
    recorded(path, look_up)
    path.write_text(path.read_text().replace('"sound"', damaged))
    with (
        pytest.raises(dejarun.TraceError, match=r"run.jsonl:2: .* is damaged"),
        dejarun.replay(path),
    ):
        look_up()


@pytest.mark.parametrize("text", ['$["o\x0fd key"][0]', r'$["a\x"]', r'$["\u12"]'])
def test_a_quoted_key_that_is_not_json_is_not_a_path(text):
    with pytest.raises(ValueError, match="is not a path"):
        parse_path(text)


@pytest.mark.parametrize("text", ["{'api_key':{ {apikey: s {'api_key'", "{'secrets': [", "token="])
def test_a_secrets_name_at_the_end_of_a_text_takes_nothing_after_it(tmp_path, text):
    path, result = tmp_path / "run.jsonl", [text, "next", {text: "last"}]
    look_up = dejarun.tool(effect="read")(lambda: result)
    recorded(path, look_up)
    with dejarun.replay(path):
        _, following, by_key = look_up()
    assert (following, list(by_key.values())) == ("next", ["last"])
