"""Secrets in the spellings of everyday tools, and everyday values that only resemble them."""

import json

import pytest

from dejarun.redaction.redactor import Redactor
from dejarun.redaction.stand_ins import luhn_sum

S, OLD = "Hn5w8Tq2Lz7Rb4Kd9Xv3", "Pw3Jc8Vy1Ne6Ug0Ax5Zs"
CARRIERS = [lambda value: value, lambda value: json.dumps({"out": value}), lambda v: repr([v])]


def card(start):
    return f"{start}{-luhn_sum(start + '0') % 10}"


def in_fours(number, gap):
    return gap.join(number[at : at + 4] for at in range(0, len(number), 4))


def assert_hidden(value, *secrets):
    for carry in CARRIERS:
        hidden = Redactor().value(carry(value))
        text = json.dumps(hidden, ensure_ascii=False)
        assert [secret for secret in secrets if secret in text] == [], text
        assert Redactor().value(hidden) == hidden
    json.loads(Redactor().value(json.dumps(value)))


@pytest.mark.parametrize(
    "value",
    [
        f"SESSION_ID={S}",
        {"sessionid": S},
        f"got JSESSIONID={S}; Path=/",
        f'curl -b "app={S}" https://a.test',
        f"a.test\tFALSE\t/\tTRUE\t0\tapp\t{S}\n",
        [{"name": "app", "value": S, "httpOnly": True}],
        {"columns": ["id", "password"], "rows": [[1, OLD], [2, S]]},
        [["login", "api_key"], ["ann", OLD], ["bo", S]],
        f"INSERT INTO users (login, password) VALUES ('ann', '{OLD}'), ('bo', '{S}');",
        f"[SQL: INSERT INTO u (login, password) VALUES (?, ?)]\n[parameters: ('ann', '{S}')]",
        f"-[ RECORD 1 ]---\nid       | 1\npassword | {S}\n",
        f"      key      | value\n---------------+------\n smtp_password | {S}\n",
        f"Your new API key:\n\n```\n{S}\n```",
        f"the token for staging was {S}.",
        f'  ~ master_password = "{OLD}" -> "{S}"',
        f"password: {OLD} => {S}",
        {"field": "password", "old": OLD, "new": S},
        {"password": {"before": OLD, "after": S}},
        {"OutputKey": "ApiKey", "OutputValue": S},
        {"value": S, "key": "STRIPE_SECRET"},
        f"apiVersion: v1\ndata:\n  DATABASE_URL: {S}\n  OTHER: {OLD}\nkind: Secret\n",
        {"kind": "Secret", "metadata": {"name": "a"}, "data": {".dockerconfigjson": S}},
        {"conn": {"sensitive": True, "type": "string", "value": S}},
        {"Name": "/prod/payments", "Type": "SecureString", "Value": S},
        {"name": "projects/1/secrets/db/versions/1", "payload": {"data": S}},
        [{"keyName": "key1", "permissions": "FULL", "value": S}],
        f"/r?oauth_signature={OLD}%26{S}&oauth_version=1.0",
        f"X-Hub-Signature: sha1={S}",
        f"{S} is your new password",
        f'<meta name="csrf-token" content="{S}">',
        f"echo 'ann:{S}' | chpasswd",
        {"recovery_codes": [S, OLD]},
        f"spring.datasource.password={S}",
        {"carrier_key": f"{OLD}.{S}.abc"},
        f"I have reset the password to {S} for you",
        f"Incorrect API key provided: {S}. You can find",
        f"keytool -storepass {S} -keypass {OLD} -list",
        {"action": "fill", "selector": "#password", "text": S},
        {"text": S, "element": "Password textbox"},
        f"https://a.test/data?q=Oslo&appid={S}",
        f"ann:$6$salt${S}:19000:0:99999:7:::",
        f"I got glrt-{S} from the dashboard",
        f"I got dp.pt.{S}{OLD} from the dashboard",
        f"I got sha256~{S}{OLD} from the dashboard",
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_a_secret_is_hidden(value):
    assert_hidden(value, S, OLD)


@pytest.mark.parametrize(
    "name",
    [
        *("mot_de_passe", "Mot de passe", "contraseña", "Contrasena", "senha", "Kennwort"),
        *("wachtwoord", "hasło", "lösenord", "salasana", "Пароль", "clé secrète", "passcode"),
    ],
)
def test_a_plain_word_is_hidden_under_a_foreign_name(name):
    for value in ({name: "walnut"}, f"{name}: walnut\n", f"{name}:\nwalnut\n"):
        assert_hidden(value, "walnut")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Your password\nhunter2\n", "hunter2"),
        ("Your password is:\nwalnut\n", "walnut"),
        ("The verification token is 483920.", "483920"),
        ("card: blue\npin: 4821\n", "4821"),
        ("Your verification code is 582913", "582913"),
        ("I have reset the password to hunter2 for you", "hunter2"),
        ("Your password has been reset to 'hunter2'.", "hunter2"),
        ("mnemonic: " + "ability able absurd access " * 2 + "zoo wrong youth absent", "absurd"),
        ('{"born": "March 17, 1984"}', "1984"),
        ("token: xkqzvbnwrt", "xkqz"),
    ],
)
def test_a_short_secret_is_hidden_in_prose(text, secret):
    assert_hidden(text, secret)


@pytest.mark.parametrize("name", ["card_cvv", "cardCvc", "cvv2", "pin", "card_pin"])
def test_a_cards_code_is_hidden(name):
    assert_hidden({name: "737"}, "737")


@pytest.mark.parametrize(
    "number",
    [
        *map(card, ["453900001234", "3612340001234", "37123400001234", "621790001234567890"]),
        *(in_fours(card("453900001234567"), gap) for gap in ".\u00a0\u2009\u2011"),
        in_fours(card("621790001234567890"), " "),
        *("".join(chr(zero + int(n)) for n in card("453900001234567")) for zero in (0xFF10, 0x660)),
    ],
    ids=ascii,
)
def test_a_card_is_hidden_at_any_length_and_in_any_digits(number):
    for text in (f"My card is {number}.", f"card {number} 123"):
        assert_hidden(text, number[:4], json.dumps(number)[1:-1])
        assert "4000" in Redactor().text(text)


@pytest.mark.parametrize(
    "value",
    [
        {"prior_authorization": "required", "token": "USDC", "pincode": "560001"},
        {"credentials": "MD, PhD", "cookie": "chocolate chip", "pin": "top"},
        "prior_authorization: required\ntoken: USDC\n",
        {"session_id": "0b0f5a52-7b6e-4c1d-9a57-3c1f2e8d4b6a"},
        {"thoughtSignature": S, "signature": S, "case_sensitive": True, "value": S},
        {"content": "I have reset your password", "id": "a8F3kLm92Qx7"},
        "Reset the password for order AB12CD34EF, tracking call_8F3kLm92Qx7abc",
        {"name": "reset_password", "parameters": {"via": {"default": "email"}}},
        {"required": ["user", "password"], "enum": ["first", "second"]},
        {"errors": {"password": ["is too short"]}},
        {"kind": "ConfigMap", "data": {"COLOUR": "blue"}},
        {"type": "token", "text": "2024"},
        {"name": "reset_password", "text": "Sent"},
        "Send the password to user123, or change your password to something longer.",
        "/app?appid=440",
        {"ean": card("400638133393")},
        "auth = base64.b64encode(raw.encode()).decode()\n",
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_an_everyday_value_stays(value):
    for carry in CARRIERS:
        assert Redactor().value(carry(value)) == carry(value)
