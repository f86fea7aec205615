import pytest

from dejarun.config.document import append_case
from dejarun.errors import ConfigError

NEW = {"trace": "b"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "cases:\n  - trace: b\n"),
        ("kind: replay # é", "kind: replay # é\ncases:\n  - trace: b\n"),
        ("cases:\nclock: real\n", "cases:\n  - trace: b\nclock: real\n"),
        ("cases: [] # none\n", "cases: # none\n  - trace: b\n"),
        ("cases: [{trace: a}]\n", "cases: [{trace: a}, {trace: b}]\n"),
        ("cases:\n- trace: a # why\n", "cases:\n- trace: a # why\n- trace: b\n"),
        (
            "# top\ncases:\n    - trace: a\n      # why\n\n# when\nschedule: '@daily'\n",
            "# top\ncases:\n    - trace: a\n      # why\n    - trace: b\n\n# when\n"
            "schedule: '@daily'\n",
        ),
    ],
)
def test_a_case_is_added_and_the_rest_stays(tmp_path, before, after):
    file = tmp_path / "s.yaml"
    file.write_text(before, encoding="utf-8")
    append_case(file, NEW)
    assert file.read_text(encoding="utf-8") == after


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_line_ends_mode_and_links_stay(tmp_path, encoding):
    file, link = tmp_path / "s.yaml", tmp_path / "link.yaml"
    file.write_bytes("cases:\r\n- trace: é\r\n".encode(encoding))
    file.chmod(0o640)
    link.symlink_to(file)
    append_case(link, NEW)
    assert file.read_bytes() == "cases:\r\n- trace: é\r\n- trace: b\r\n".encode(encoding)
    assert file.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [link, file]


def test_text_that_looks_like_a_number_is_quoted(tmp_path):
    file = tmp_path / "s.yaml"
    file.touch()
    append_case(file, {"args": {"a": "1e3", "b": "7", "c": 7}})
    assert file.read_text().split()[3:] == ["a:", '"1e3"', "b:", "'7'", "c:", "7"]


@pytest.mark.parametrize("text", ["x-c: &c\n- trace: a\ncases: *c\n", "{kind: eval}", "cases: a"])
def test_a_layout_that_cannot_be_added_to_is_left_alone(tmp_path, text):
    file = tmp_path / "s.yaml"
    file.write_text(text)
    with pytest.raises(ConfigError, match="yourself:\n- trace: b"):
        append_case(file, NEW)
    assert file.read_text() == text
