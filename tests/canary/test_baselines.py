import json
import os
import re
from pathlib import Path

import pytest

from tests.support import REPO
from tests.support.http import Response

SAMPLE = Path(__file__).parents[1] / "fixtures" / "baseline-1.json"
SAMPLE_2 = SAMPLE.with_name("baseline-2.json")
PARCEL = {"eta": "mañana", "owner": "mia@example.com", "legs": [{"km": 3, "note": None}]}


@pytest.fixture
def api(site):
    return site({"/parcels/1": PARCEL, "/other": PARCEL})


@pytest.fixture
def case(api):
    return {"url": f"{api.url}/parcels/1"}


def test_no_baseline_is_an_error_that_names_the_command_and_only_a_warning_in_check(
    api, case, watch
):
    watch.define(case)
    assert watch.verdict() == ("error", ["no_baseline"])
    assert "dejarun canary record api" in watch.findings[0]["message"]
    checked = watch.run("check")
    assert (checked.status, watch.run("run").status, api.requests) == (0, 3, [])
    assert "no baseline" in checked.text


def test_format_2_is_what_is_written_and_format_1_still_reads(api, watch):
    env = {"CARRIER_URL": api.url}
    watch.start_with({"url": "${CARRIER_URL}/parcels/1", "same": ["eta"]}, env=env)
    written, kept = (json.loads(file.read_bytes()) for file in (watch.baseline, SAMPLE_2))
    assert written | {"latency_ms": 100} == kept
    for sample in (SAMPLE_2, SAMPLE):
        watch.baseline.write_bytes(sample.read_bytes())
        assert watch.verdict(env) == ("pass", [])
    api.pages["/parcels/1"] = PARCEL | {"eta": "today"}
    assert watch.verdict(env) == ("fail", ["value_changed"])
    api.pages["/parcels/1"] = PARCEL
    assert "changed" in watch.record(env=env).out.split()
    assert "sample" not in watch.baseline.read_text()


def test_a_shape_baseline_holds_no_value_but_those_pinned(api, case, watch):
    api.pages["/parcels/1"] = {"to": "Ilse Varga", "legs": [{"km": 7351, "by": "road"}]}
    watch.start_with(case | {"same": ["legs[*].by"]})
    text = watch.baseline.read_text()
    assert [word for word in ("Ilse", "7351", "road") if word in text] == ["road"]
    watch.define(case | {"compare": "exact"})
    assert watch.verdict() == ("error", ["baseline_outdated"])


@pytest.mark.parametrize(
    ("stored", "now", "status"),
    [
        ("redacted-1-secret", "USDC", "pass"),
        ("pay in redacted-2-secret today", "pay in USDC today", "pass"),
        ("pay in redacted-2-secret", "pay in USDC, or else", "fail"),
        ("user1@redacted.example", "nobody", "fail"),
    ],
)
def test_what_an_old_baseline_hid_fits_one_word(api, case, watch, stored, now, status):
    api.pages["/parcels/1"] = {"note": now}
    watch.start_with(case | {"compare": "exact"})
    old = json.loads(watch.baseline.read_text()) | {"format": 1}
    old["answer"]["sample"] = {"note": stored}
    watch.baseline.write_text(json.dumps(old))
    assert watch.verdict()[0] == status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_a_baseline_reads_however_it_was_saved(case, watch, encoding):
    watch.start_with(case | {"compare": "exact"})
    text = watch.baseline.read_text("utf-8").replace("\n", "\r\n\r\n")
    watch.baseline.write_bytes(text.encode(encoding))
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: f"<<<<<<< HEAD\n{text}",
        lambda text: text.replace('"number"', '"numbr"'),
        lambda text: text.replace('"shape"', '"shap"'),
    ],
)
def test_a_damaged_baseline_spoils_only_its_case_and_can_be_recorded_again(case, watch, damage):
    watch.start_with(case, case | {"name": "two"})
    watch.baseline.write_text(damage(watch.baseline.read_text("utf-8")), "utf-8")
    one, two = watch.cases()
    assert (one["status"], two["status"]) == ("error", "pass")
    assert "one.json" in one["findings"][0]["message"]
    assert "one.json" in watch.run("check").text
    watch.record()
    assert watch.verdict() == ("pass", [])


def test_a_damaged_sample_can_be_recorded_again(case, watch):
    watch.start_with(case | {"compare": "text"})
    damaged = json.loads(watch.baseline.read_text())
    damaged["answer"]["sample"] = [7]
    watch.baseline.write_text(json.dumps(damaged))
    assert watch.verdict() == ("error", ["baseline_unreadable"])
    watch.record()
    assert watch.verdict() == ("pass", [])


def test_text_with_personal_data_can_be_recorded_again_with_a_new_pattern(api, case, watch):
    api.pages["/parcels/1"] = "Call +44 20 7946 0958\nBuild 12"
    watch.start_with(case | {"compare": "text"})
    watch.define(case | {"compare": "text", "ignore_text": [r"Build \d+"]})
    assert watch.verdict() == ("error", ["baseline_outdated"])
    assert "Record it again" in watch.run("check").text
    watch.record()
    api.pages["/parcels/1"] = "Call +44 20 7946 0958\nBuild 13"
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize(("field", "word"), [("first_name", "Ilse"), ("password", "tr0ub4dor-xq7")])
def test_what_is_ignored_stays_hidden_where_else_it_stands(api, case, watch, field, word):
    api.pages["/parcels/1"] = {"user": {field: word}, "note": f"Sent {word} a letter"}
    watch.start_with(case | {"compare": "exact", "ignore": [f"user.{field}"]})
    assert json.loads(watch.baseline.read_text())["answer"]["sample"]["user"][field] == "(ignored)"
    assert watch.verdict() == ("pass", [])
    api.pages["/parcels/1"] = {"user": {field: word}, "note": f"Sent {word} a parcel"}
    assert watch.verdict() == ("fail", ["value_changed"])
    assert word.encode() not in watch.everything_written()


def test_a_shape_names_no_key_that_holds_a_persons_name(api, case, watch):
    person = {"first_name": "Ilse", "last_name": "Price"}
    api.pages["/parcels/1"] = person | {"Unit Price": 1, "by": {"Dr Ilse K. Price": 2}}
    watch.start_with(case)
    text = watch.baseline.read_text()
    assert "Ilse" not in text and "Unit Price" in text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_repeated_key_is_refused_with_its_name_and_line(case, watch, encoding):
    watch.start_with(case)
    before, key, after = watch.baseline.read_text("utf-8").partition('"$.eta"')
    watch.baseline.write_text(f'{before}{key}: "number",\n{key}{after}', encoding)
    assert watch.verdict() == ("error", ["baseline_unreadable"])
    line = before.count("\n") + 2
    assert f'"$.eta" is repeated on line {line}' in watch.findings[0]["message"]


def test_a_baseline_past_the_limit_is_refused_by_name(case, watch):
    watch.start_with(case)
    os.truncate(watch.baseline, 65 * 2**20)
    assert watch.verdict() == ("error", ["baseline_unreadable"])
    assert "one.json is not a baseline: it is over the limit of 64 MiB" in watch.run("check").text


def test_a_newer_baseline_is_refused_by_name_and_left_alone(case, watch):
    watch.start_with(case)
    watch.baseline.write_text('{"format": 3}')
    assert watch.verdict() == ("error", ["baseline_unreadable"])
    assert "one.json has format 3" in watch.findings[0]["message"]
    assert watch.run("canary", "record").status == 3
    assert watch.baseline.read_text() == '{"format": 3}'


def test_recording_again_leaves_the_file_alone_when_only_values_moved(api, case, watch):
    watch.start_with(case)
    before = watch.baseline.read_bytes()
    api.pages["/parcels/1"] = PARCEL | {"eta": "today"}
    assert "unchanged" in watch.record().out
    assert watch.baseline.read_bytes() == before


def test_add_widens_a_baseline_and_plain_record_replaces_it(api, case, watch):
    watch.start_with(case)
    api.pages["/parcels/1"] = {"eta": None, "legs": []}
    watch.record("--add")
    assert watch.verdict() == ("pass", [])
    api.pages["/parcels/1"] = PARCEL
    assert watch.verdict() == ("pass", [])
    api.pages["/parcels/1"] = PARCEL | {"legs": [{"note": None}]}
    assert watch.verdict() == ("fail", ["field_removed"])


@pytest.mark.parametrize(
    ("reply", "can_force"),
    [
        (Response(PARCEL, 500), False),
        (Response("", 200, {"cf-mitigated": "challenge"}), False),
        (Response("{", 200, {"content-type": "application/json"}), False),
        (Response({"error": "quota exceeded"}), True),
        (Response("<title>404 Not Found</title>", 200, {"content-type": "text/html"}), True),
    ],
)
def test_an_error_page_is_not_enshrined(api, case, watch, reply, can_force):
    watch.start_with(case)
    before = watch.baseline.read_bytes()
    api.pages["/parcels/1"] = reply
    assert watch.run("canary", "record").status == 1
    assert watch.baseline.read_bytes() == before
    assert watch.run("canary", "record", "--force").status == (0 if can_force else 1)


def test_recording_says_what_the_baseline_cannot_see(api, case, watch):
    api.pages["/parcels/1"] = lambda request: {"legs": [], "n": len(api.requests)}
    watch.define(case | {"same": ["n"]})
    said = watch.record().out
    assert "$.legs was empty" in said
    assert "$.n differs between samples" in said


def test_a_baseline_follows_an_origin_from_a_variable_but_not_another_path(api, site, watch):
    watch.start_with({"url": f"${{BASE:-{api.url}}}/parcels/1"})
    moved = site({"/parcels/1": PARCEL, "/v2/parcels/1": PARCEL})
    assert watch.verdict({"BASE": moved.url}) == ("pass", [])
    assert moved.paths[-1] == "/parcels/1"
    assert watch.verdict({"BASE": f"{moved.url}/v2"}) == ("error", ["baseline_outdated"])


def test_editing_the_origin_is_a_notice_and_a_rotated_key_is_nothing(api, site, watch):
    path = "/parcels/1?api_key=${KEY}"
    watch.start_with({"url": api.url + path}, env={"KEY": "first-key"})
    assert watch.verdict({"KEY": "second-key"}) == ("pass", [])
    watch.define({"url": api.url + path, "headers": {"Authorization": "Bearer newly-added"}})
    assert watch.verdict({"KEY": "first-key"}) == ("pass", [])
    watch.define({"url": site({"/parcels/1": PARCEL}).url + path})
    assert watch.verdict({"KEY": "first-key"}) == ("pass", ["origin_changed"])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("same: [$.etaa]", "matches nothing"),
        ("ignore: ['$.legs[*].kms']", "matches nothing"),
        ("same: [$.eta]", "To record its value"),
        ("absent: [$.eta]", "is there in"),
        ("ignore: [$]", "nothing to compare"),
        ("same: ['$.a[']", "is not a path"),
        ("selector: 'a[['\n    compare: text", "not a CSS selector"),
        ("ignore_text: ['(']\n    compare: text", "not an RE2 pattern"),
    ],
)
@pytest.mark.parametrize("command", ["check", "run"])
def test_a_path_that_cannot_work_is_a_configuration_error(api, case, watch, keys, words, command):
    watch.start_with(case)
    watch.write("canaries/api.yaml", f"cases:\n  - name: one\n    url: {case['url']}\n    {keys}\n")
    api.requests.clear()
    ran = watch.run(command)
    assert (ran.status, api.requests) == (2, [])
    assert "canaries/api.yaml:4: " in ran.text
    assert words in ran.text


@pytest.mark.parametrize("path", ["$.owner", "$"])
def test_a_redacted_value_cannot_be_pinned(case, watch, path):
    watch.define(case | {"same": [path]})
    for command in (["canary", "record"], ["check"]):
        ran = watch.run(*command)
        assert ran.status == 2 and "pins a redacted value" in ran.text


def test_any_name_gets_a_file_of_its_own_inside_the_folder(case, watch):
    names = ["../../x", "a/b", "a-b", "A-B", "con", ".", "é" * 300, "日本", "a b"]
    watch.start_with(*(case | {"name": name} for name in names))
    files = list(watch.root.rglob("*.json"))
    assert {file.parent for file in files} == {watch.baseline.parent}
    assert len({file.name.lower() for file in files}) == len(names)
    assert [(x["name"], x["status"]) for x in watch.cases()] == [(name, "pass") for name in names]


def test_baselines_made_under_the_first_redaction_rules_still_fit(site, watch):
    token = "Xk39dkLq0Zp81mmQ7fA2"
    answer = {"carrier_token": token, "password": "zzzzzzzz1", "eta": 1}
    shop = site({"/j": answer, "/t": f"DB_PASS={token}\npassword: abc123def456"})
    watch.define(
        {"name": "exact", "url": f"{shop.url}/j", "compare": "exact"},
        {"name": "text", "url": f"{shop.url}/t", "compare": "text"},
        {"name": "query", "url": f"{shop.url}/j?carrier_token={token}&db_pass=abcde"},
    )
    stored = json.loads((REPO / "tests/fixtures/baselines-1-secrets.json").read_text())
    for name, baseline in stored.items():
        watch.write(f"canaries/baselines/api/{name}.json", json.dumps(baseline))
    assert [case["status"] for case in watch.cases()] == ["pass"] * 3
    answer["eta"] = 2
    assert [case["status"] for case in watch.cases()] == ["fail", "pass", "pass"]
    answer["eta"] = 1
    watch.record()
    assert not any(token in file.read_text() for file in watch.root.glob("**/api/*.json"))


def test_a_person_who_is_a_key_or_a_retyped_value_is_not_kept(site, watch):
    def answer(name, note):
        customer = {"first_name": name, "last_name": "Price"}
        return {"customer": customer, "Price": 1, "seats": {f"{name} Price": 3}, "note": note}

    api = site({"/a": answer("Ottoline", 1)})
    watch.start_with({"url": f"{api.url}/a"})
    api.pages["/a"] = answer("Perpetua", "Call Perpetua") | {"Price": None}
    assert watch.verdict() == ("fail", ["now_null", "type_changed"])
    watch.accept()
    assert watch.verdict() == ("pass", [])
    assert not re.search(b"Ottoline|Perpetua", watch.everything_written())
