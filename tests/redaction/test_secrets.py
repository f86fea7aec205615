import base64
import gzip
import hashlib
import json
import re
import string
from urllib.parse import quote

import httpx
import pydantic
import pytest

import dejarun
from tests.support.http import Response, serve
from tests.support.model import chat_model, says
from tests.support.runs import lines, recorded, replayed

ADDRESS, PASSWORD, KEY = "mia.li@shop.com", "Tr0ub4dor9x", "sk-proj-Zq81LmN0pQrStUv4"
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl"

# A value, and the part of it that must not reach the file.
LEAKS = [
    (f"write to\n{ADDRESS}.", "mia.li"),
    (f"/find?to={quote(ADDRESS)}", "mia.li"),
    ('{"to": "mia.li\\u0040shop.com"}', "mia.li"),
    ("mia.li&#64;shop.com", "mia.li"),
    ({ADDRESS: 1}, "mia.li"),
    ((ADDRESS.encode(), b"\xff " + ADDRESS.encode()), "mia.li"),
    (f"\ud800 {ADDRESS}", "mia.li"),
    ("zoë@exämple.de", "mple.de"),
    (f"Incorrect API key provided: {KEY}", KEY[8:]),
    (f"session {JWT}", JWT[21:]),
    ("AKIAIOSFODNN7EXAMPLE", "IOSFODNN"),
    ("-----BEGIN RSA PRIVATE KEY-----\nMIIBOgIBAAJB\n-----END RSA PRIVATE KEY-----", "MIIBOg"),
    ({"user": {"Password": PASSWORD}}, PASSWORD),
    ({"db_password": "short"}, "short"),
    ({"credentials": {"first": ["a b", PASSWORD]}}, PASSWORD),
    ({"pin": 483920}, "483920"),
    (json.dumps({"outer": json.dumps({"apiKey": PASSWORD})}), PASSWORD),
    (str({"client_secret": PASSWORD}), PASSWORD),
    (repr(json.dumps(json.dumps({"password": PASSWORD}))), PASSWORD),
    (f"credentials: password: {PASSWORD}", PASSWORD),
    (f"secrets:pin = {PASSWORD}", PASSWORD),
    ("Authorization: Token plainword please", "plainword"),
    ("password: correcthorsebatterystaple.", "horse"),
    ({"password": str(b"word")}, "b'word'"),
    ({"password": "пароль-пароль"}, "пароль"),
    ("password=" + "\x01" * 9, "u0001"),
    (f"cookie=a=b&c Cookie: lang=en; sid={PASSWORD}", PASSWORD),
    (f"OPENAI_API_KEY={PASSWORD}\n", PASSWORD),
    (f"postgresql://app:{PASSWORD}@db.internal/shop", PASSWORD),
    (f"/v1/models?key={PASSWORD}&page=2", PASSWORD),
    (f"curl -H 'Authorization: Bearer {PASSWORD}'", PASSWORD),
    (pydantic.SecretStr(PASSWORD), PASSWORD),
    ({b"password": PASSWORD.encode()}, PASSWORD),
    ([("Authorization", f"Token {PASSWORD}")], PASSWORD),
    (str([(b"x-api-key", PASSWORD.encode())]), PASSWORD),
    ([{"name": "DB_PASSWORD", "value": PASSWORD}], PASSWORD),
    ({"X-Shop-Token": PASSWORD}, PASSWORD),
    ({"PRIVATE-TOKEN": PASSWORD}, PASSWORD),
    ({"Ocp-Apim-Subscription-Key": PASSWORD}, PASSWORD),
    (f"deploy --token={PASSWORD}", PASSWORD),
    (f"user%5Bpassword%5D={PASSWORD}", PASSWORD),
    (f"/file?v=1&amp;sig={PASSWORD}", PASSWORD),
    (f"Cookie: lang=en; sid={PASSWORD}", PASSWORD),
    (f"<wsse:Password>{PASSWORD}</wsse:Password>", PASSWORD),
    (f'Content-Disposition: form-data; name="password"\r\n\r\n{PASSWORD}\r\n--x', PASSWORD),
    ("redis://app:Zm9v/YmFy+cXV4@cache/0", "Zm9v/YmFy"),
    (f"mysql://app:a#b,{PASSWORD}@db/shop", PASSWORD),
    ("-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\nMIIBOgIBAAJB\n", "MIIBOg"),
    ("-----BEGIN PGP PRIVATE KEY BLOCK-----\n\nlQOYBF4xAAJB\n", "lQOYBF"),
    ("card 4242 4242 4242 4242", "4242"),
    ({"number": 5555555555554444}, "55554444"),
]


@pytest.mark.parametrize(("value", "secret"), LEAKS, ids=[ascii(v)[:30] for v, _ in LEAKS])
def test_a_secret_reaches_the_agent_and_no_part_of_the_file(path, value, secret):
    @dejarun.tool(effect="write")
    def echo(given):
        return given

    @dejarun.tool(effect="read")
    def fails():
        raise ValueError(value)

    @dejarun.agent
    def agent(given):
        with pytest.raises(ValueError):
            fails()
        return echo(given)

    assert recorded(path, agent, value) is value
    assert secret not in path.read_text()
    assert lines(path, "end")[0].get("incomplete") is None
    replayed(path, agent, dry_run=True)
    with dejarun.replay(path, dry_run=True):
        assert agent(value) == value


@pytest.mark.parametrize(
    "spell",
    [
        lambda secret: f"postgresql://app:{quote(secret, safe='')}@db/shop",
        lambda secret: str({"password": secret}),
        lambda secret: str({b"password": secret.encode()}),
        lambda secret: str({"secrets": ["one", secret]}),
        lambda secret: f"Login(password={secret!r})",
        lambda secret: repr(json.dumps({"password": secret})),
        lambda secret: [("x-api-key", secret)],
        lambda secret: str([("x-api-key", secret)]),
        lambda secret: [{"name": "password", "value": secret}],
    ],
)
def test_a_secret_is_removed_whole_whatever_punctuation_it_holds(path, spell):
    give = dejarun.tool(effect="read")(lambda: spell(f"Zq9{signs}Kx7wv"))
    for signs in [*string.punctuation, " ", "\"'"]:
        recorded(path, give)
        assert not re.search("Zq9|Kx7wv|incomplete", path.read_text()), signs


def test_a_secret_is_cut_out_of_the_middle_of_a_run_of_percent_escapes(path):
    encoded = "".join(f"%{byte:02X}" for byte in f'"é {ADDRESS} é'.encode())
    recorded(path, dejarun.tool(effect="read")(lambda: encoded))
    assert lines(path, "call")[0]["result"] == "%22%C3%A9%20user1%40redacted.example%20%C3%A9"


def test_bytes_that_redaction_turns_into_utf8_still_replay(path):
    agent = dejarun.agent(lambda sender: len(sender) > 0)
    recorded(path, agent, "zoë@shop.com".encode("latin-1"))
    assert "shop.com" not in path.read_text()
    assert replayed(path, agent) is True


@pytest.mark.parametrize(
    "value",
    [
        {"max_tokens": 4096, "token_count": 12, "signature": "EqQBCgIYAhIM1gbcDa9"},
        {"properties": {"password": {"type": "string", "description": "Your password"}}},
        {"password": None, "token": True},
        {"required": ["password", "confirmPassword"], "event": ["token", "Route66"]},
        "http://localhost:8000/@home, http://[::1]:80/@home and http://host:{port}/@home",
        "Use self.token = token, or http://localhost:8000,@home",
        ["logo@2x.png", "git@github.com:a/b.git", "@mia", "a @ b"],
        [1767605400123456, "1767605400123", "4242424242424241", 0.4242424242424242],
        "Reset your password: open the settings. Basic usage is free.",
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_only_looks_like_a_secret_is_kept(path, value):
    recorded(path, dejarun.tool(effect="read")(lambda: value))
    assert lines(path, "call")[0]["result"] == value


def test_equal_values_share_a_stand_in_and_others_do_not_and_none_is_hashed(path):
    people = [ADDRESS, "bo@shop.com", ADDRESS.upper()]
    recorded(path, dejarun.tool(effect="read")(lambda: people))
    stand_ins = lines(path, "call")[0]["result"]
    assert stand_ins == [f"user{number}@redacted.example" for number in (1, 2, 1)]
    assert pydantic.TypeAdapter(pydantic.EmailStr).validate_python(stand_ins[0])
    assert hashlib.sha256(ADDRESS.encode()).hexdigest()[:8] not in path.read_text()


def test_the_headers_hashes_do_not_depend_on_a_secret(path):
    def header(address):
        tool = dejarun.tool(effect="read", name="notify")(lambda to=address: 1)
        recorded(path, dejarun.agent(prompt=f"Escalate to {address}")(lambda: tool()))
        return lines(path)[0]["prompt_hash"], lines(path)[0]["tools"]["notify"]

    assert header(ADDRESS) == header("bo@shop.com")


def test_tags_and_reasons_are_redacted(path):
    recorded(path, lambda: (dejarun.tag(user=ADDRESS, api_key=PASSWORD), dejarun.fail(KEY)))
    assert not any(secret in path.read_text() for secret in (ADDRESS, PASSWORD, KEY))


def test_a_password_is_removed_from_text_before_and_after_it_is_known_as_one(path):
    hear = dejarun.tool(effect="read", name="hear")(lambda: f"mine is {PASSWORD}")
    log_in = dejarun.tool(effect="read", name="log_in")(lambda password: f"{password} is wrong")

    def work():
        return log_in(hear().split()[-1])

    recorded(path, work)
    assert PASSWORD not in path.read_text()
    assert replayed(path, work) == "redacted-1-secret is wrong"


@dejarun.tool(effect="read")
def same(value):
    return value


@dejarun.tool(effect="model")
def summarise(passengers=(), people=()):
    return "Done."


def post(url, **options):
    return httpx.post(url, verify=False, **options).status_code


NAMED = {"password": PASSWORD, "last_name": "Okonkwo"}
BOTH = f"{PASSWORD}/Okonkwo"
CHAT = {"model": "m", "messages": [{"role": "user", "content": json.dumps(NAMED)}]}
LEARNED_LATE = {
    "a repeated text": lambda url: (same(BOTH), same(NAMED), same(BOTH)),
    "a tag": lambda url: (dejarun.tag(who=BOTH), same(NAMED)),
    "a reason": lambda url: dejarun.fail(BOTH) or NAMED,
    "a URL": lambda url: post(f"{url}/{BOTH}", json=NAMED),
    "a model's URL": lambda url: post(f"{url}/v1/chat/completions?who={BOTH}", json=CHAT),
    "a header": lambda url: post(f"{url}?api_key={PASSWORD}", headers={"x-who": PASSWORD}),
    "a cookie": lambda url: post(url, headers={"cookie": f"app={same(PASSWORD + 'z')}"}),
    "a new cookie": lambda url: post(f"{url}/log-in/{same(PASSWORD + 'z')}"),
}


@pytest.mark.parametrize("work", LEARNED_LATE.values(), ids=LEARNED_LATE)
def test_a_value_that_is_learned_late_is_removed_from_every_line(path, work):
    def reply(request):
        headers = {"set-cookie": f"app={PASSWORD}z"} if "log-in" in request.path else {}
        return Response("ok", headers=headers)

    with serve(reply) as server:
        agent = dejarun.agent(name="agent")(lambda: work(server.url))
        recorded(path, agent)
    assert not re.search(f"{PASSWORD}|Okonkwo|incomplete", path.read_text())
    replayed(path, agent, dry_run=True)


def test_a_value_that_is_learned_late_is_removed_from_text_in_an_older_encoding(path):
    read = dejarun.tool(effect="read")(lambda: f"Zoë wrote {BOTH}".encode("latin-1"))
    look_up = dejarun.tool(effect="read", name="look_up")(lambda: NAMED)
    recorded(path, lambda: (read(), look_up()))
    text, _ = replayed(path, lambda: (read(), look_up()))
    assert text == b"Zo\xeb wrote redacted-1-secret/Belavrin"


@pytest.mark.parametrize("field", ["passengers", "people"])
def test_a_list_in_a_model_request_is_redacted_with_its_name(path, field):
    recorded(path, summarise, **{field: [{"name": "Ada Okonkwo"}]})
    assert "Okonkwo" not in path.read_text()


def test_a_pattern_leaves_the_tags_of_a_trace_alone(path):
    dejarun.configure(redact={"patterns": [r"\$\w+"]})
    with serve(lambda request: "ok") as server:

        def work():
            return same((1, "$cash")), post(f"{server.url}/v1/chat/completions", json=CHAT)

        recorded(path, work)
    assert lines(path, "call")[0]["result"] == {"$tuple": [1, "redacted-1-secret"]}
    assert replayed(path, work) == ((1, "$cash"), 200)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("frame", ["{}", "data: {}"])
def test_a_password_that_is_learned_late_is_removed_from_an_earlier_stream(path, frame, end):
    pieces = PASSWORD[:4], PASSWORD[4:]
    body = "".join(frame.format(json.dumps({"text": piece})) + end for piece in pieces)
    log_in = dejarun.tool(effect="read")(lambda password: True)
    with serve(lambda request: Response(body.encode())) as server:
        recorded(path, lambda: (httpx.get(server.url, verify=False).text, log_in(PASSWORD)))
    assert pieces[1] not in path.read_text()


def test_http_is_redacted_in_url_headers_and_compressed_bodies(path):
    def reply(request):
        body = json.dumps({"echo": PASSWORD, "owner": ADDRESS, "access_token": "n3wT0kenValue"})
        headers = {"content-encoding": "gzip", "set-cookie": "sid=c00kieValue123; Path=/"}
        return Response(gzip.compress(body.encode()), headers=headers)

    def work():
        url = f"{server.url}/users/{quote(ADDRESS)}?api_key=qu3ryKeyValue"
        headers = {"x-api-key": "h3aderValue", "content-encoding": "gzip"}
        content = gzip.compress(b"password=f0rmValue")
        options = {"auth": ("app", PASSWORD), "headers": headers, "verify": False}
        return httpx.post(url, content=content, **options).json()

    with serve(reply) as server:
        assert recorded(path, work)["owner"] == ADDRESS
    basic = base64.b64encode(f"app:{PASSWORD}".encode()).decode()
    secrets = ["mia.li", PASSWORD, basic, "n3wT0", "c00kie", "qu3ry", "h3ader", "f0rm"]
    assert [secret for secret in secrets if secret in path.read_text()] == []
    assert replayed(path, work, dry_run=True)["owner"] == ADDRESS


def test_a_secret_split_over_a_models_deltas_is_joined_first(path):
    def ask(url):
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Who?"}]}
        events = httpx.post(f"{url}/v1/chat/completions", json=body, verify=False).text.split(
            "\n\n"
        )
        deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events[:-2]]
        return "".join(delta.get("content", "") for delta in deltas)

    with chat_model(lambda body: says(f"Ask {ADDRESS} for {KEY}.")) as model:
        assert recorded(path, ask, model.url) == f"Ask {ADDRESS} for {KEY}."
    assert "mia." not in path.read_text()
    assert replayed(path, lambda: ask(model.url)) == (
        "Ask user1@redacted.example for redacted-1-secret."
    )


@pytest.mark.parametrize("wrap", [str, str.encode, lambda text: {"delta": text}])
def test_a_secret_split_over_a_generators_chunks_is_joined_first(path, wrap):
    @dejarun.tool(effect="model")
    def words():
        yield from map(wrap, ["Ask mi", "a.l", "i@sh", "op.com now"])

    agent = dejarun.agent(lambda: (yield from words()))
    recorded(path, lambda: list(agent()))
    assert not any(piece in path.read_text() for piece in ("Ask mi", "i@sh", "op.com"))
    again = replayed(path, lambda: list(agent()))
    assert again == list(map(wrap, ["Ask user1@redacted.example", "", "", " now"]))


def test_users_add_fields_patterns_and_an_allow_list_and_the_trace_carries_them(path):
    rules = {"fields": ["full_name"], "patterns": [r"CUST-\d{6}"], "allow": ["@ours.com"]}
    dejarun.configure(redact=rules)
    send = dejarun.tool(effect="read")(lambda fullName, text: text)

    def work():
        return send("Mia Li", "CUST-123456, help@ours.com")

    recorded(path, work)
    assert lines(path, "call")[0]["args"] == {
        "fullName": "redacted-1-secret",
        "text": "redacted-2-secret, help@ours.com",
    }
    dejarun.configure(redact={})
    assert replayed(path, work) == "CUST-123456, help@ours.com"


@pytest.mark.parametrize("row", ["{}", "{},Mia"])
def test_addresses_that_are_yielded_one_by_one_stay_apart(path, row):
    @dejarun.tool(effect="read")
    def subscribers():
        yield from map(row.format, [ADDRESS, "bo@shop.com"])

    agent = dejarun.agent(lambda: (yield from subscribers()))
    recorded(path, lambda: list(agent()))
    assert "shop.com" not in path.read_text()
    again = replayed(path, lambda: list(agent()))
    assert again == [row.format(f"user{number}@redacted.example") for number in (1, 2)]
