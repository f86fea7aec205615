"""Each effect outside a tool, in each mode, is checked in the world against docs/replay.md."""

import pytest

from tests.support.effects import COLUMNS, documented, world_of

ROWS = {
    "file": "A file",
    "sqlite": "A SQLite",
    "process": "A process",
    "python_socket": "A socket from Python",
    "c_socket": "A socket from C",
    "uvloop": "A socket on uvloop",
    "provider": "A write by the provider",
}


@pytest.mark.parametrize("column", COLUMNS)
def test_an_effect_ends_as_documented(tmp_path, column):
    with world_of(tmp_path, list(ROWS)) as world:
        found = world.try_in(column, list(ROWS))
    assert found == {effect: documented(row, column) for effect, row in ROWS.items()}


@pytest.mark.parametrize("column", COLUMNS)
def test_a_connection_opened_at_import_ends_as_documented(tmp_path, column):
    with world_of(tmp_path, ["pool"], POOL="1") as world:
        assert world.try_in(column, ["pool"]) == {"pool": documented("A pooled", column)}
