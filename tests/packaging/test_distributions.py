import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_recorder_is_the_same_release_with_fewer_dependencies():
    whole, recorder = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "runner")
    )
    for key in ("version", "requires-python", "license", "entry-points"):
        assert recorder[key] == whole[key]
    assert set(recorder["dependencies"]) < set(whole["dependencies"])
