"""Every finding is printed with what to do about it."""

import pytest

from dejarun.cli.run import show_job
from dejarun.common.codes import CODES
from dejarun.common.document import Item, Section, as_markdown, findings
from dejarun.common.remedies import REMEDIES
from dejarun.common.results import CaseResult, Finding, JobResult


def printed(capsys, *found):
    show_job(JobResult.of("j", "replay", [CaseResult("c", "fail", list(found))]), None)
    return [line.strip() for line in capsys.readouterr().out.splitlines()[2:]]


def test_every_code_is_printed_with_a_remedy(capsys):
    assert REMEDIES.keys() == set(CODES)
    for code in CODES:
        assert printed(capsys, Finding(code, "notice", "it")) == [f"{code}: it", REMEDIES[code]]


def test_a_findings_own_remedy_replaces_the_usual_one_and_stands_once(capsys):
    found = [Finding("field_removed", "breaking", path, remedy="Accept it.") for path in "ab"]
    assert printed(capsys, *found) == ["field_removed: a", "field_removed: b", "Accept it."]


def test_a_list_that_is_cut_short_keeps_its_remedy(capsys):
    found = [Finding("field_removed", "breaking", path, remedy="Accept it.") for path in "abcdefg"]
    assert printed(capsys, *found)[-2:] == [
        "Accept it.",
        "and 2 more findings. --verbose shows them all.",
    ]


@pytest.mark.parametrize("text", ["a\n# b", "``` \n[a](http://b.test)", "<img src=a>", "`[a](b)`"])
def test_no_part_of_a_finding_becomes_markdown(text):
    markdown_it = pytest.importorskip("markdown_it")
    found = findings([Finding(text, "breaking", text, detail=text, remedy=text)])
    written = as_markdown([Section(text, [Item(text, [found], text, text)])])
    html = markdown_it.MarkdownIt().render(written)
    assert [html.count(tag) for tag in ("<h", "<a ", "<img", "<li>")] == [1, 0, 0, 2]


def test_no_word_of_a_plain_line_becomes_a_link_a_mention_or_a_quotation():
    line = [("> see https://a.test, www.a.test or #12", "bold"), " @ops", ("*b*", "quote")]
    assert as_markdown([line]) == r"**\> see `https://a.test,` `www.a.test` or `#12`** `@ops` `*b*`"
