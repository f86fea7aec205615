import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dejarun.canary.shape import compare_shape, learn, read_shape
from dejarun.common.paths import parse_path


def differences(samples, now, ignore=()):
    shape = read_shape(learn(samples).written())
    found = compare_shape(shape, [now], [parse_path(path) for path in ignore])
    return [f"{finding.severity} {finding.code} {finding.path}" for finding in found]


@pytest.mark.parametrize(
    ("samples", "now"),
    [
        ([{"a": 1, "b": "x"}], {"b": "y", "a": 2.5}),
        ([[{"a": 1}, "x"]], ["y", {"a": 1.0}]),
        ([{"items": [{"a": 1}]}], {"items": []}),
        ([{"items": []}], {"items": [{"a": 1}]}),
        ([{"a": None}], {"a": {"b": 1}}),
        ([{"a": None}, {"a": 1}], {"a": None}),
        ([{"a": 1, "b": 1}, {"a": 1}], {"a": 1}),
        ([{"days": {}}], {"days": {"2026-01-01": 1}}),
        ([{"days": {"2026-01-01": 1}}], {"days": {}}),
        ([{"n": 1, "2026-01-01": [1]}], {"n": 1, "2026-01-02": [2]}),
        ([{"USD": 1.1, "EUR": 1, "HRK": 7}], {"USD": 1.2, "EUR": 1, "XCG": 2}),
        ([[{"a": "1"}, {"b": "1"}, {"c": "1"}]], [{"d": "1"}]),
    ],
)
def test_no_finding(samples, now):
    assert differences(samples, now) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("17", "18"),
        ("2026-01-01T10:00:00Z", "2026-01-02T10:00:00+01:00"),
        ("2026-W01", "2026-Q2"),
        ("Jan 5, 2026", "6 Feb 2026"),
        ("3f2b8c1e-9d4a-4c6b-8e2f-1a2b3c4d5e6f", "00000000-9d4a-4c6b-8e2f-1a2b3c4d5e6f"),
        ("cus_NffrFeUfNV2Hib", "cus_QXg1o8vcGmoR32"),
        ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "01BX5ZZKBKACTAV9WEVGEMMVRY"),
        ("C-7", "C-77"),
        ("user_1", "user_2"),
        ("u1", "u2"),
        ("HAT001", "HAT2X"),
        ("1.2.3", "v2.0.0-rc1"),
        ("mia@example.com", "noah@example.org"),
    ],
)
def test_a_map_keyed_by_ids_is_judged_by_its_entries(before, after):
    samples = [{"by": {before: {"n": 1}}}]
    assert differences(samples, {"by": {after: {"n": 2}}}) == []
    assert differences(samples, {"by": {after: {}}}) == ["breaking field_removed $.by[*].n"]


@pytest.mark.parametrize(
    "names",
    [
        "line1 line2",
        "p50 p95 p99",
        "md5 sha256",
        "ipv4 ipv6",
        "change_24h change_7d",
        "16x16 48x48",
        "temperature_2m",
        "x1 y1 x2 y2",
        "2fa_enabled",
        "ID NAME CITY",
        "LAT LON",
        "QTY SUM VAT NET",
        "USD VAT NET",
        "ADDR1 ADDR2",
        "Q1 Q2 Q3 Q4",
        pytest.param(" ".join(f"{a}_{b}" for a in "abcdefghijk" for b in "abcdefghijk"), id="wide"),
        "@type @id",
        "estimatedTimeOfArrival isAPIKeyValid",
        "billing shipping",
    ],
)
def test_field_names_are_not_taken_for_ids(names):
    first, *rest = names.split()
    found = differences([dict.fromkeys([first, *rest], "x")], dict.fromkeys(rest, "x"))
    assert found == [f"breaking field_removed $.{first}"]


@pytest.mark.parametrize(
    ("sample", "now", "expected"),
    [
        ({"a": 1}, {"b": 1}, ["breaking field_removed $.a", "notice field_added $.b"]),
        ({"a": None}, {}, ["breaking field_removed $.a"]),
        ({"a": 1}, {"a": "1"}, ["breaking type_changed $.a"]),
        ({"a": 1}, {"a": True}, ["breaking type_changed $.a"]),
        ({"a": {"b": 1}}, {"a": None}, ["breaking now_null $.a"]),
        ([{"a": 1}], {"items": [{"a": 1}]}, ["breaking type_changed $"]),
        ([{"a": 1}], [{"a": 1}, {"a": "x"}], ["breaking type_changed $[*].a"]),
        ([{"a": 1}], [{}, {}], ["breaking field_removed $[*].a"]),
        ([{"a": 1}], [{"a": 1}, {}], ["notice field_sometimes_absent $[*].a"]),
        ({"odd key": {"*": 1}}, {"odd key": {}}, ['breaking field_removed $["odd key"]["*"]']),
        ({"1": {"a": 1}}, {"2": {"a": 1}, "at": "x"}, ["notice field_added $.at"]),
    ],
)
def test_findings(sample, now, expected):
    assert differences([sample], now) == expected


def test_ignoring_a_path_hides_it_and_nothing_else():
    sample = {"debug": {"a": 1}, "items": [{"at": 1, "id": 1}]}
    now = {"items": [{"at": "x"}]}
    found = differences([sample], now, ["debug", "items[*].at"])
    assert found == ["breaking field_removed $.items[*].id"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just("x"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b", "", "7", "u1", "a.b", "*"]), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(values, values)
def test_no_sample_breaks_a_shape_that_was_learned_from_it(one, other):
    for sample in (one, other):
        assert differences([one, other], sample) == []
