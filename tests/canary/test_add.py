import pytest

from tests.support.http import Response

PAGE = Response("<p>Terms</p>", 200, {"content-type": "text/html"})


@pytest.fixture
def api(site):
    return site({"/v2/parcels": {"id": 1}, "/terms": PAGE})


def test_add_writes_cases_that_pass_and_keeps_the_files_comments(api, watch):
    env = {"TOKEN": "walnut-42"}
    file = watch.write("canaries/api.yml", "# ours\ncases:\n")
    header = "Authorization: Bearer ${TOKEN}"
    for path in ("/v2/parcels", "/v2/parcels", "/terms"):
        ran = watch.run("canary", "add", api.url + path, "--job", "api", "-H", header, env=env)
        assert ran.status == 0, ran.text
    results = [(case["name"], case["status"]) for case in watch.cases(env)]
    assert results == [("v2-parcels", "pass"), ("v2-parcels-2", "pass"), ("terms", "pass")]
    assert api.requests[-1].headers["authorization"] == "Bearer walnut-42"
    assert file.read_text().startswith("# ours\n")
    assert file.read_text().count("compare: text") == 1
    assert b"walnut" not in watch.everything_written()


def test_a_job_that_cannot_be_edited_is_named(api, watch):
    watch.write("canaries/api.yaml", f"<<: {{cases: [{{url: '{api.url}/terms'}}]}}")
    ran = watch.run("canary", "add", f"{api.url}/v2/parcels", "--job", "api")
    assert (ran.status, ran.err.partition(": ")[0]) == (2, "canaries/api.yaml")


def test_add_needs_only_a_url(api, watch):
    assert watch.run("canary", "add", f"{api.url}/v2/parcels").status == 0
    assert watch.run("run").status == 0


@pytest.mark.parametrize(
    ("path", "options", "status", "words"),
    [
        ("/gone", [], 1, "404"),
        ("/v2/parcels?api_key=walnut-42", [], 2, "${API_TOKEN}"),
        ("/v2/parcels", ["-H", "X-Api-Key: walnut-42"], 2, "${API_TOKEN}"),
        ("/v2/parcels", ["-H", "X-Api-Key: ${KEY:-walnut-424242}"], 2, "${API_TOKEN}"),
        ("/v2/parcels", ["-H", "Cookie: sid=walnut-424242; a=${HOME}"], 2, "${API_TOKEN}"),
        ("/v2/parcels?api_key=${KEY:-walnut-42}", [], 2, "${API_TOKEN}"),
        ("/v2/parcels", ["-H", "X-Api-Key: ${NOT_SET}"], 2, "NOT_SET"),
        ("/v2/parcels", ["-H", "walnut-42"], 2, "a name and a value"),
        ("/v2/parcels", ["--same", "$.eta"], 2, "matches nothing"),
        ("/v2/parcels", ["--compare", "bytes"], 2, "shape"),
        ("/v2/parcels", ["--job", "../up"], 2, "cannot name a job"),
        ("x", [], 2, "URL"),
    ],
)
def test_a_refused_add_leaves_nothing_behind(api, watch, path, options, status, words):
    ran = watch.run("canary", "add", api.url + path, *options)
    assert (ran.status, watch.everything_written()) == (status, b"")
    assert words in ran.text
    assert "walnut" not in ran.text


@pytest.mark.parametrize("arguments", [["apii"], ["api", "--case", "on"]])
def test_record_corrects_a_mistyped_name(api, watch, arguments):
    watch.define({"url": api.url})
    ran = watch.run("canary", "record", *arguments)
    assert (ran.status, api.requests) == (2, [])
    assert "Did you mean" in ran.err


def test_an_unset_variable_stops_only_its_own_job(api, watch):
    watch.define({"url": f"{api.url}/v2/parcels"})
    watch.write("canaries/a.yaml", {"cases": [{"url": "${NOT_SET}/x"}]})
    ran = watch.run("canary", "record")
    assert (ran.status, watch.baseline.exists()) == (3, True)
    assert "NOT_SET" in ran.err
