import json
from random import Random

import pytest

from dejarun.redaction.redactor import Redactor

NAMES = "password token cookies first_name name address zip phone dob kind data sensitive".split()  # noqa: SIM905
PIECES = [
    *NAMES,
    *":=,|\n\t \"'\\{}[]()<>`@&\0é",
    *(": ", " = ", ", ", "\r\n", "- ", "->", "%22", "&quot;", "\x1b[0m", "<<EOT", "Secret", "true"),
    *("Li Wei", "12 Main St", "28271", "Hn5w8Tq2Lz7Rb4", "a@b.co", "1990-04-05", "1911-13-19"),
    *("+44 20 7946 0958", "4242424242424242", "redacted-1-secret", "-----BEGIN PRIVATE KEY-----"),
]


def generated(random, depth=0):
    text = "".join(random.choices(PIECES, k=random.randint(1, 12)))
    if depth > 2 or random.random() < 0.4:
        return random.choice([text, text, random.choice(PIECES), 28271, -28271.5, 4242424242424242])
    inner = [generated(random, depth + 1) for _ in range(random.randint(1, 4))]
    record = {random.choice([*NAMES, text]): each for each in inner}
    return random.choice([inner, record, record, json.dumps(record), repr(record)])


def test_any_value_comes_out_as_json_of_its_type_that_a_second_redaction_keeps():
    random = Random(1)
    for _ in range(2000):
        value = generated(random)
        hidden = Redactor().json(json.dumps(value).encode())
        assert type(json.loads(hidden)) is type(value)
        assert Redactor().json(hidden) == hidden


@pytest.mark.parametrize(
    "value",
    [
        "KEY:8d]+442079 7946",
        "a@b.co_@b.co",
        "Secret=\n1-3-t",
        "cookie=946 11-13-19pa",
        "phone:" + "42" * 14,
        "dob:42424242424242419",
        "-----BEGIN PRIVATE KEY-----n5w8Tq2Lz7Rb4Secreta@b.co",
        {"cookies": "firstname:'ob'"},
        {"token": "-----BEGIN PRIVATE KEY-----}", "name": "424242424242424cret+"},
    ],
)
def test_a_stand_in_that_touches_other_text_is_not_hidden_again(value):
    hidden = Redactor().value(value)
    assert hidden != value
    assert Redactor().value(hidden) == hidden


@pytest.mark.parametrize("piece", ["password:[", "first_name|"])
def test_a_long_word_full_of_names_is_hidden_whole_and_not_read_once_for_each(piece):
    assert len(Redactor().text(piece * 3000)) < 500


@pytest.mark.parametrize(
    "value",
    [
        "login ok user=ada session=Hn5w8Tq2Lz7Rb4",
        {"field": "password", "from": "Hn5w8", "to": "Hn5w9"},
        "machine api.shop.test login bob password Hn5w8",
        {"security_answer": "Hn5w8"},
    ],
)
def test_secrets_in_logs_and_records(value):
    assert "Hn5w" not in json.dumps(Redactor().value(value))
