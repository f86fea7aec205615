import gzip
import json
import zlib

import pytest

from tests.support.http import Response

PARCEL = {"id": 1, "eta": "soon", "currency": "EUR", "legs": [{"mode": "road"}]}
JSON = {"content-type": "application/json"}
HTML = {"content-type": "text/html"}
TERMS = "<h1>Terms</h1><p>Café visits cost €5.</p><p>Robots are <b>welcome</b>.</p>"


@pytest.fixture
def changed(site, watch):
    def verdict(before, after, **case):
        api = site({"/p": before})
        watch.start_with({"url": f"{api.url}/p", **case})
        api.pages["/p"] = after
        return watch.verdict()

    return verdict


def test_a_break_names_the_command_that_accepts_it_and_only_that_changes_the_baseline(
    changed, watch
):
    now = {key: PARCEL[key] for key in PARCEL if key != "eta"}
    assert changed(PARCEL, now) == ("fail", ["field_removed"])
    assert watch.findings[0]["path"] == "$.eta"
    assert watch.run("run").status == 1
    command = watch.findings[0]["remedy"].partition("dejarun ")[2].split()
    assert command[:4] == ["alerts", "accept", "api/one", "--change"]
    assert "$.eta was removed" in watch.run(*command, "--yes").out
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (Response({}, 401), "access_denied"),
        (Response({}, 403), "access_denied"),
        (Response({}, 402), "payment_required"),
        (Response({}, 404), "not_found"),
        (Response({}, 429, {"Retry-After": "30"}), "rate_limited"),
        (Response(PARCEL, 503), "status_changed"),
        (Response("", 403, {"cf-mitigated": "challenge"}), "bot_challenge"),
        (Response("<title>Just a moment...</title>", 200, HTML), "bot_challenge"),
        (Response("<p>Please verify you are human</p>", 200, HTML), "bot_challenge"),
        (Response("<p>Hello</p>", 200, HTML), "media_type_changed"),
        (Response('{"id": ', 200, JSON), "body_unparseable"),
        (Response("", 200, JSON), "body_unparseable"),
        (Response("junk", 200, JSON | {"content-encoding": "gzip"}), "body_unparseable"),
        (Response("[" * 101 + "]" * 101, 200, JSON), "response_too_deep"),
        (Response("[" * 500_000, 200, JSON), "response_too_deep"),
        (Response("<div>" * 500_000 + "_cf_chl_opt", 200, HTML), "response_too_deep"),
        (Response("", 302, {"location": "/p"}), "too_many_redirects"),
    ],
)
def test_each_kind_of_refusal_has_its_code(changed, watch, reply, code):
    assert changed(PARCEL, reply) == ("fail", [code])
    is_another_answer = code == "media_type_changed" or (reply.status, reply.body) == (200, "")
    assert ("accept" in watch.findings[0]) == is_another_answer


@pytest.mark.parametrize(
    ("headers", "code", "words"),
    [
        ({"Deprecation": "@1800000000"}, "deprecated", "2027-01-15"),
        ({"Sunset": "Sat, 01 May 2027 00:00:00 GMT"}, "sunset", "01 May 2027"),
        ({"X-Robots-Tag": "noindex, noai"}, "usage_signal", "X-Robots-Tag: noai"),
        ({"tdm-reservation": "1"}, "usage_signal", "tdm-reservation: 1"),
        ({"Content-Usage": "train-ai=n"}, "usage_signal", "Content-Usage: train-ai=n"),
    ],
)
def test_warnings_in_headers_are_notices(changed, watch, headers, code, words):
    assert changed(PARCEL, Response(PARCEL, 201, headers)) == ("pass", [code])
    assert words in watch.findings[-1]["message"]


@pytest.mark.parametrize(
    ("same", "edit", "codes"),
    [
        ("currency", {"id": 2}, []),
        ("currency", {"currency": "USD"}, ["value_changed"]),
        ("id", {"id": 1.0}, []),
        ("legs[*].mode", {"legs": [{"mode": "road"}] * 2}, []),
        ("legs[*].mode", {"legs": []}, []),
        ("legs[*].mode", {"legs": [{"mode": "road"}, {"mode": "air"}]}, ["value_changed"]),
        ("legs[0].mode", {"legs": []}, ["value_changed"]),
    ],
)
def test_same_pins_values(changed, same, edit, codes):
    assert changed(PARCEL, PARCEL | edit, same=[same])[1] == codes


def test_exact_sees_past_key_order_redaction_and_ignored_paths(changed):
    before = {"a": "mia@example.com", "b": "noah@example.com", "n": 1, "at": 1}
    after = {"n": 1.0, "b": "noah@example.com", "a": "mia@example.com"}
    assert changed(before, after, compare="exact", ignore=["at"]) == ("pass", [])


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ([1, 2], [2, 1], "value_changed"),
        ([1], [True], "value_changed"),
        ("a,b", "a, b", "text_changed"),
        ("", "a", "body_unparseable"),
        (*(Response(x, 200, {"content-type": "image/png"}) for x in "ab"), "value_changed"),
    ],
)
def test_exact_sees_any_other_change(changed, before, after, code):
    status, codes = changed(before, after, compare="exact")
    assert (status, set(codes)) == ("fail", {code})


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (TERMS.encode("cp1252"), {"content-type": "text/html; charset=ISO-8859-1"}),
        (TERMS.encode("utf-16"), {"content-type": "text/html; charset=utf-8"}),
        (f'<meta charset="iso-8859-15">{TERMS}'.encode("iso-8859-15"), {}),
        (TERMS, {"content-type": "text/html; charset=nonsense"}),
        (gzip.compress(TERMS.encode(), mtime=0), {"content-encoding": "gzip"}),
        (zlib.compress(TERMS.encode(), wbits=-15), {"content-encoding": "deflate"}),
        (TERMS.replace("é", "e&#x301;").replace(" ", "&nbsp;\n "), {}),
        (f"<div>{TERMS}<script>x</script><!-- y --><p hidden>z</p><style>a{{}}</style>", {}),
        (TERMS.replace("<b>wel", "<i>wel</i><b>"), {}),
    ],
)
def test_another_encoding_or_markup_is_no_change(changed, body, headers):
    before, after = Response(TERMS, 200, HTML), Response(body, 200, HTML | headers)
    assert changed(before, after, compare="text") == ("pass", [])


def test_changed_terms_give_a_diff_of_only_the_watched_part(changed, watch):
    def page(day, word):
        body = f"<nav>{day}</nav><main>{TERMS.replace('welcome', word)}<p>Seen {day}</p></main>"
        return Response(body, 200, HTML)

    case = {"compare": "text", "selector": "main", "ignore_text": [r"Seen \d+"]}
    assert changed(page(1, "welcome"), page(2, "banned"), **case) == ("fail", ["text_changed"])
    assert watch.findings[0]["detail"] == "- Robots are welcome.\n+ Robots are banned."


def test_an_edit_deep_in_a_long_paragraph_is_shown(changed, watch):
    before, after = ("word " * 500 + end for end in ("allowed", "forbidden"))
    changed(before, after, compare="text")
    assert watch.findings[0]["detail"].endswith("forbidden")


def test_a_selector_that_no_longer_matches_fails(changed):
    before, after = (Response(x, 200, HTML) for x in ("<main>a</main>", "<p>a</p>"))
    assert changed(before, after, compare="text", selector="main") == ("fail", ["selector_missing"])


def test_a_long_page_that_mentions_bot_checks_is_no_challenge(changed):
    page = Response("<p>We may verify you are human.</p>" + TERMS * 30, 200, HTML)
    assert changed(page, page, compare="text") == ("pass", [])


def test_odd_but_common_json_is_kept_and_shown_safely(changed, watch):
    before = Response('{"\\ud800\\u001b": "\\udfff", "a": NaN, "b": 1e999}', 200, JSON)
    assert changed(before, before, compare="exact") == ("pass", [])
    assert changed(before, {"a": "", "b": ""}) == ("fail", ["field_removed"])
    assert watch.findings[0]["message"].isprintable()


def test_a_flood_of_findings_is_cut_with_the_breaks_first(changed, watch):
    names = [f"{a}_{b}" for a in "abcdefgh" for b in "abcdefgh"]
    status, codes = changed({"z": [1]}, {"z": ["x"], **dict.fromkeys(names, 1)})
    assert (status, codes[0], len(watch.findings)) == ("fail", "type_changed", 50)
    assert "more" in json.dumps(watch.findings[-1])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"2027-01-01": "open", "2027-01-02": "shut"}, {"error": "over quota"}),
        (Response(TERMS, 200, HTML), Response("<title>503 Service Unavailable</title>", 200, HTML)),
    ],
)
def test_an_error_served_as_a_success_fails_where_no_field_could_go(changed, watch, before, after):
    assert changed(before, after) == ("fail", ["error_page"])
    watch.record("--force")
    assert watch.verdict() == ("pass", [])


PERSON = {"customer_name": "Ilse Varga", "phone": "+44 20 7946 0321", "street": "14 Alder Row"}
OTHER = {"customer_name": "Noah Brandt", "phone": "+44 20 7946 0999", "street": "9 Birch Lane"}


@pytest.mark.parametrize("field", PERSON)
@pytest.mark.parametrize("how", ["same", "exact"])
def test_a_change_of_personal_data_is_noticed_where_it_is_compared(changed, watch, field, how):
    case = {"same": [field]} if how == "same" else {"compare": "exact"}
    assert changed(PERSON, PERSON | {field: OTHER[field]}, **case) == ("fail", ["value_changed"])
    assert watch.findings[0]["path"] == f"$.{field}"
    held = [key for key in PERSON if PERSON[key] in watch.baseline.read_text()]
    assert held == ([field] if how == "same" else [])


def test_personal_data_that_stays_the_same_is_no_change(changed, watch):
    before = [PERSON | {"n": 1}, OTHER]
    assert changed(before, [PERSON | {"n": 2}, OTHER], compare="exact")[1] == ["value_changed"]
    assert changed(before, before, compare="exact") == ("pass", [])
    assert changed(before, [OTHER | {"n": 1}, PERSON], compare="exact")[0] == "fail"


def test_a_phone_number_in_a_text_is_watched_and_not_stored(changed, watch):
    before, after = (f"Terms\nPhone: {each['phone']}" for each in (PERSON, OTHER))
    assert changed(before, before, compare="text") == ("pass", [])
    assert changed(before, after, compare="text") == ("fail", ["text_changed"])
    assert b"7946" not in watch.everything_written()
