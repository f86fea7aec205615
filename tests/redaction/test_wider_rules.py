import base64
import gzip
import json
import os
import shutil

import pytest

import dejarun
from dejarun.redaction.redactor import Redactor
from dejarun.trace.reader import read_trace
from tests.support import REPO, wider_agent
from tests.support.cli import Project
from tests.support.leaks import leaks
from tests.support.runs import diverges, lines, recorded, replayed

SECRET = "Hn5w8Tq2Lz7Rb4Kd9Xv3"
KEY = ["-----BEGIN EC PRIVATE KEY-----", "MHcCAQ" + SECRET * 3, "-----END EC PRIVATE KEY-----"]


def record_results(path, *results):
    give = dejarun.tool(effect="read", name="give")(lambda n: results[n])
    agent = dejarun.agent(name="giver")(lambda: [give(n) for n in range(len(results))] and None)
    recorded(path, agent)
    return agent


def test_no_part_of_a_generated_secret_stays():
    stored = ((leak, json.dumps(Redactor().value(leak.value))) for leak in leaks(1500))
    assert [text for leak, text in stored if any(part in text for part in leak.parts)] == []


@pytest.mark.parametrize(
    "value",
    [
        "".join(f"{n:>3}\t{line}\n" for n, line in enumerate(KEY)),
        "".join(f"-{line}\n" for line in KEY),
        [f"{line}\n" for line in KEY],
        KEY,
        f"\x1b[1mpassword\x1b[0m: \x1b[31m{SECRET}\x1b[0m",
        f"AccountName=a;AccountKey={SECRET}==;EndpointSuffix=x",
        f"app:{SECRET}@tcp(db:3306)/shop",
        f"https://a.test/f?sv=2020&sig={SECRET}%3D&se=1",
        f"get(url, auth=('app', '{SECRET}'))",
        f"password: correct horse {SECRET}\n",
        f"const token =\n  '{SECRET}';",
        f"     1\tpassword = \\\n     2\t    '{SECRET}'",
        f"export DB_PASS=\\\n{SECRET}",
        f"password = <<-EOT\n  first line\n  {SECRET}\n  EOT",
        f'variable "db_password" {{\n  type = string\n  default = "{SECRET}"\n}}',
        f'<input type="password" name="pw" value="{SECRET}">',
        f"db.internal:5432:*:postgres:{SECRET}\n",
        f"echo {SECRET} | docker login -u app --password-stdin",
        f"echo '{SECRET}' | sudo -S ls",
        f"htpasswd -bc /etc/users app {SECRET}",
        f"ConvertTo-SecureString '{SECRET}' -AsPlainText",
        f"smtp.login('app', '{SECRET}')",
        f"https://a.test/callback?code={SECRET}&state=1",
        f"HASH_SALT={SECRET}",
        f'psk="{SECRET}"',
        f"Passwort: {SECRET}",
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_form_goes_whole(path, value):
    record_results(path, value)
    assert SECRET not in path.read_text()
    assert read_trace(path).problem is None


@pytest.mark.parametrize(
    "value",
    [
        "max_tokens=4096\nMAX_TOKENS=100\nSORT_KEY=created_at\n",
        {"sort_key": "created_at", "key": "PROJ-1234", "idempotency_key": "a8F3kLm92Qx7"},
        "Cookie: lang=en",
        "password=${DB_PASSWORD} token: {{token}}",
        "Boarding Pass: 12A\nPrimary Key: customer_id\nPassword: must be long",
        "def connect(host, password=None):\n    token = lexer.next_token()\n",
        "def connect(user,password,\n            host,port,name):",
        "token,count\nthe,12\nof,3\n",
        "| Field | Password |\n| --- | --- |\n| a | must be long |\n| b | yes |",
        "salt: 2 tsp\nhttps://a.test/track?code=DE-1234",
    ],
)
def test_what_is_no_secret_stays(value):
    assert Redactor().value(value) == value


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("id,password,name\n", "{0},{1},user{0}\n"),
        ('"id","name","Password"\r\n', '"{0}","Doe, J","{1}"\r\n'),
        ("id\tapi_key\tname\n", "{0}\t{1}\tuser{0}\n"),
        ("| password | name |\n| --- | --- |\n", "| `{1}` | user{0} |\n"),
        (" id | db_password\n----+------\n", " {0} | {1}\n"),
        ("│ id │ token │\n├────┼───────┤\n", "│ {0} │ {1} │\n"),
        ("    name    password\n", "{0}  user{0}  {1}\n"),
    ],
    ids=["csv", "quoted", "tsv", "markdown", "psql", "boxed", "pandas"],
)
def test_a_tables_column_goes_from_its_first_row_to_its_last(path, head, row):
    def table(value):
        return head + "".join(row.format(n, value(n)) for n in range(1, 400)) + "\nThat is all."

    agent = record_results(path, table(lambda n: f"{SECRET}{n}x"))
    assert read_trace(path).calls[0].result == table(lambda n: f"redacted-{n}-secret")
    replayed(path, agent)


def test_the_environments_secrets_are_known_by_value(path, monkeypatch):
    monkeypatch.setenv("CARRIER_TOKEN", SECRET)
    monkeypatch.setenv("DATABASE_URL", "postgres://app:walnut%40hazel9@db/shop")
    monkeypatch.setenv("SORT_KEY", "created_at")
    record_results(path, f"denied for {SECRET} and walnut@hazel9, by created_at")
    assert lines(path, "call")[0]["result"] == (
        "denied for redacted-1-secret and redacted-2-secret, by created_at"
    )


@pytest.mark.parametrize("spoiler", [object(), "x" * 9000], ids=["incomplete", "max_bytes"])
def test_a_late_password_leaves_a_trace_that_has_stopped(path, spoiler):
    dejarun.configure(max_bytes=8000)
    record_results(path, "try walnut-hazel-9", spoiler, {"password": "walnut-hazel-9"})
    assert "walnut" not in path.read_text()
    assert read_trace(path).calls[0].result == "try redacted-1-secret"
    assert read_trace(path).problem


def test_thousands_of_passwords_are_each_remembered(path):
    many = [f"Xy{n}abc99" for n in range(3000)]
    record_results(path, " ".join(f"password={each}" for each in many), " ".join(many))
    assert "abc99" not in path.read_text()


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"DB_PASSWORD=redacted-1-secret&{SECRET}", "secret"),
        (f"it was redacted-1-secret;{SECRET} then", "half-redacted secret"),
        (f"the key for staging was {SECRET}", "possible secret"),
        (base64.b64encode(b"write to ann@shop.test today").decode(), "encoded e-mail address"),
        (
            base64.b64encode(gzip.compress(f"password={SECRET}".encode(), mtime=0)).decode(),
            "encoded secret",
        ),
        (f"API_KEY={SECRET}".encode().hex(), "encoded secret"),
    ],
)
def test_scan_flags_what_redaction_left(tmp_path, path, text, kind):
    record_results(path, "PLACE")
    path.write_text(path.read_text().replace("PLACE", text))
    ran = Project(tmp_path).run("traces", "scan", path, "--json")
    assert ran.status == 1
    assert kind in [flag["kind"] for flag in ran.json()["flags"]]


def test_a_trace_replays_under_the_rules_that_it_was_recorded_with(tmp_path, path):
    shutil.copy(REPO / "tests/fixtures/trace-1-secrets.jsonl", path)
    assert "Vb72kQm9Xz41Lp" in replayed(path, wider_agent.answer)
    project = Project(tmp_path, {"config.yaml": {"redact": {"personal": True}}})
    assert project.run("traces", "scan", path).status == 1
    before = path.read_bytes()
    assert "Would change 1 of 1" in project.run("traces", "redact", path, "--dry-run").out
    assert path.read_bytes() == before

    assert "Changed 1 of 1" in project.run("traces", "redact", path).out
    assert not any(part in path.read_text() for part in ("Vb72kQ", "Kq81mZ", "1990-04"))
    assert project.run("traces", "scan", path).status == 0
    assert "user1@redacted.example" in replayed(path, wider_agent.answer)
    with diverges(path, "input_changed"):
        wider_agent.answer("another letter")
    assert "Changed 0 of 1" in project.run("traces", "redact", path).out


def test_a_trace_of_format_2_holds_its_long_input_once_and_replays(path):
    shutil.copy(REPO / "tests/fixtures/trace-2.jsonl", path)
    assert path.read_text().count(wider_agent.LETTER) == 1
    trace = read_trace(path)
    assert trace.calls[1].args["body"]["messages"][1]["content"].endswith(wider_agent.LETTER)
    assert [(mark.match, mark.expect) for mark in trace.marks] == [(["command"], [{"says": "no"}])]
    assert replayed(path, wider_agent.answer).startswith("CARRIER_TOKEN=Vb72")  # its own default


def test_redact_keeps_a_cut_off_line_and_leaves_an_open_run(tmp_path, path):
    record_results(path, "PLACE", "PLACE")
    path.write_text(path.read_text().replace("PLACE", f"DB_PASS={SECRET}").rpartition('","ms')[0])
    project = Project(tmp_path)
    ran = project.run("traces", "redact", path)
    assert (ran.status, "may still be going on" in ran.err) == (2, True)
    os.utime(path, (0, 0))
    assert project.run("traces", "redact", path).status == 0
    assert SECRET not in path.read_text()
    assert "cut off" in read_trace(path).problem


def test_personal_data_is_found_by_its_form_too(path):
    data = {"call": "+44 20 7946 0958", "dob": "1990-04-05", "placed": "2026-01-05"}
    text = "IBAN DE89 3704 0044 0532 0130 00, SSN 123-45-6789, born on 5 April 1990"
    agent = record_results(path, data, text)
    kept = path.read_text()
    assert not any(part in kept for part in ("7946", "1990", "3704", "6789"))
    assert "2026-01-05" in kept
    replayed(path, agent)
