import pytest

from dejarun.errors import ConfigError
from tests.support.cli import Project
from tests.support.runs import python

REPLAY = "kind: replay\nagent: a:b\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(files, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Project(tmp_path, files).load()

    return load


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("a-${SET}-b", "a-x: ${GONE}-b"),
        ("${SET:-other}", "x: ${GONE}"),
        ("${GONE:-http://h:1/}", "http://h:1/"),
        ("${EMPTY:-other}", "other"),
        ("a${GONE:-}", "a"),
        ("${GONE:-}", ""),
        ("$${GONE} $GONE $.a $$", "${GONE} $GONE $.a $$"),
    ],
)
def test_expansion(load, written, value):
    files = {"suites/s.yaml": f"{REPLAY}env:\n  A: {written} # ${{GONE}}"}
    job = load(files, SET="x: ${GONE}\n", EMPTY="").jobs["s"]
    assert (job.spec.env, job.unset) == ({"A": value}, ())


def test_a_variable_takes_the_type_of_its_key(load):
    text = f"{REPLAY}concurrency: ${{N}}\ndry_run: ${{DRY}}\nschedule: ${{GONE:-}}"
    spec = load({"suites/s.yaml": text}, N="7", DRY="true").jobs["s"].spec
    assert (spec.concurrency, spec.dry_run, spec.schedule) == (7, True, None)


@pytest.mark.parametrize(
    "key", ["agent", "schedule", "timeout", "concurrency", "dry_run", "clock", "alert", "cases"]
)
def test_an_unset_variable_stops_only_its_job(load, key):
    blocked = {key: "${GONE}", "kind": "replay"}
    blocked.setdefault("agent", "a:b")
    deployment = load({"suites/blocked.yaml": blocked, "suites/free.yaml": REPLAY})
    [reason] = deployment.jobs["blocked"].unset
    assert reason.startswith("suites/blocked.yaml:1: the variable GONE is not set. Set it")
    assert deployment.jobs["free"].unset == ()
    assert f'{reason} Until then "blocked" will not run.' in deployment.warnings


def test_a_job_with_an_unset_variable_keeps_its_schedule_and_its_other_keys(load):
    stuck = "agent: ${GONE}\nalert: {after: 2, remind: '${GONE}'}\nrepeat: ${GONE}"
    files = {
        "suites/a.yaml": f"kind: eval\nschedule: every 5m\n{stuck}\n",
        "suites/b.yaml": f"{REPLAY}schedule: ${{GONE}}",
    }
    a, b = (job.spec for job in load(files).jobs.values())
    assert (a.schedule, a.alert.after, a.agent) == ("every 5m", 2, "${GONE}")
    assert b.schedule == "every 1h"


def test_a_receiver_is_never_dropped_for_an_unset_variable(load):
    entry = {"type": "pagerduty", "routing_key": "k", "severity": "${GONE}", "report": "${GONE}"}
    (receiver,) = load({"config.yaml": {"alerts": [entry]}}).receivers
    assert len(receiver.unset) == 2
    with pytest.raises(ConfigError, match='"type" cannot be'):
        load({"config.yaml": {"alerts": [entry | {"type": "${GONE}"}]}})


SOURCE = {"type": "langsmith", "url": "http://127.0.0.1:9", "project": "p", "api_key": "k"}


def test_a_variable_may_name_the_type_of_a_receiver_or_a_source(load):
    alerts = [{"type": "${TO}", "url": "http://127.0.0.1:9"}]
    sources = [SOURCE | {"type": "${GONE:-langsmith}"}]
    files = {"config.yaml": {"alerts": alerts, "traces": {"sources": sources}}}
    settings = load(files, TO="slack").settings
    assert (settings.alerts[0].type, settings.traces.sources[0].type) == ("slack", "langsmith")
    with pytest.raises(ConfigError, match=r'^config.yaml:\d+: "type" cannot be "\$\{TO\}"'):
        load(files, TO="hunter2")


@pytest.mark.parametrize(
    "settings",
    [
        {"alerts": "${GONE}"},
        {"alerts": ["${GONE}", {"type": "slack", "url": "http://127.0.0.1:9"}]},
        {"traces": {"sources": "${GONE}"}},
        {"traces": {"sources": ["${GONE}"]}},
        {"traces": {"sources": [SOURCE | {"failed": ["${GONE}"]}]}},
    ],
)
def test_an_unset_variable_never_drops_a_receiver_a_source_or_its_rules(load, settings):
    with pytest.raises(ConfigError, match=r"^config.yaml:\d+: [^\n]*$"):
        load({"config.yaml": settings})


def test_an_unset_variable_neither_makes_nor_hides_another_problem(load):
    loose = f"{REPLAY}cases: [{{trace: t, mode: '${{GONE}}', max_misses: '${{GONE}}'}}]"
    assert load({"suites/s.yaml": loose}).jobs["s"].unset
    with pytest.raises(ConfigError, match=r"^canaries/c.yaml:1: POST may change[^\n]*$"):
        load({"canaries/c.yaml": "cases: [{url: '${GONE}', method: POST}]"})


def test_an_unset_variable_stops_only_its_receiver_or_the_heartbeat(load):
    alerts = [{"type": "slack", "url": "${GONE}"}, {"type": "webhook", "url": "${URL}"}]
    files = {"config.yaml": {"heartbeat": "${EMPTY}", "alerts": alerts}}
    deployment = load(files, URL="http://127.0.0.1/hook", EMPTY="")
    assert deployment.settings.heartbeat is None
    assert [len(receiver.unset) for receiver in deployment.receivers] == [1, 0]
    assert [receiver.written for receiver in deployment.receivers] == alerts


def test_an_unset_web_token_is_not_a_guessable_one(load, tmp_path):
    here = load({"config.yaml": {"web": {"token": "${GONE}"}}}).settings.web.token
    source = "from dejarun import config; print(config.load().settings.web.token)"
    elsewhere = python(source, cwd=tmp_path).stdout.strip()
    assert here != elsewhere
    assert len(here) == len(elsewhere) >= 32


@pytest.mark.parametrize("key", ["state", "database", "broker", "timezone"])
def test_an_unset_variable_that_every_job_rests_on_is_an_error(load, key):
    with pytest.raises(ConfigError, match=r"^config.yaml:1: the variable GONE is not set[^\n]*$"):
        load({"config.yaml": f"{key}: ${{GONE}}"})


@pytest.mark.parametrize(
    "text",
    [
        "cases: [{url: x, timeout: '${V}'}]",
        "cases: [{url: x, compare: '${V}'}]",
        "cases: [{url: x, method: '${V}'}]",
        "cases: [{url: x, same: ['$.a ${V}']}]",
        "cases: [{tool: 'a ${V}'}]",
        "cases: [{url: x, compare: text, ignore_text: '(a${V}b'}]",
        "schedule: ${V}",
        "concurrency: ${V}",
    ],
)
@pytest.mark.parametrize("value", ["Hunter2", "x]hunter2", "hunter2 'hunter2\" hunter2"])
def test_no_message_repeats_a_value(load, text, value):
    with pytest.raises(ConfigError, match=r"canaries/c\.yaml:1: ") as refusal:
        load({"canaries/c.yaml": text}, V=value)
    assert "hunter" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("name", "value", "secrets"),
    [
        ("API_KEY", "abc123", {"abc123"}),
        ("ANYTHING", "f00dfeedf00d", {"f00dfeedf00d"}),
        ("BASE_URL", "https://api.example.com/v1", set()),
        ("BASE_URL", "https://u:p%40ssw@h/a?sig=0123456789", {"p%40ssw", "p@ssw", "0123456789"}),
        ("BASE_URL", "https://h/hooks/Zx81Kq92Lm03Np74/send", {"Zx81Kq92Lm03Np74"}),
        ("BASE_URL", "https://t0ken@h", {"t0ken"}),
        ("DATABASE_URL", "postgresql://dejarun@h/history", set()),
        ("DATABASE_URL", "postgresql://dejarun:hunter2@h/history", {"hunter2"}),
        ("SHOP_MODEL", "gpt-4.1-mini", set()),
        ("SHOP_TENANT", "eu", set()),
    ],
)
def test_which_values_are_secrets(load, name, value, secrets):
    text = f"{REPLAY}env:\n  A: ${{{name}}}\n  B: ${{GONE_TOKEN:-a-default-in-plain-sight}}"
    assert set(load({"suites/s.yaml": text}, **{name: value}).secrets) == secrets


def test_a_receivers_url_is_a_secret_whatever_it_looks_like(load):
    deployment = load({"config.yaml": "heartbeat: ${URL}"}, URL="http://127.0.0.1/topic")
    assert deployment.secrets == ("http://127.0.0.1/topic",)
    assert "topic" not in repr(deployment)
