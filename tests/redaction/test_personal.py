import json
import re
from datetime import date

import pytest

import dejarun
from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.stand_ins import StandIn
from dejarun.trace.reader import read_trace
from tests.support import REPO, needs_shared
from tests.support.cli import Project
from tests.support.model import chat_model
from tests.support.runs import diverges, lines, recorded, replayed

CUSTOMER = {
    "first_name": "Ilse",
    "last_name": "Varga",
    "address": {"street": "14 Alder Row", "city": "Leeds", "zip": "28271"},
    "phone": "+44 20 7946 0321",
    "dob": "1984-03-09",
    "passport_number": "X4471902",
    "iban": "DE89 3704 0044 0532 0130 00",
}
PRIVATE = ("Ilse", "Varga", "Alder", "28271", "7946", "1984", "4471902", "3704")


@dejarun.tool(effect="read")
def customer():
    return CUSTOMER


@dejarun.tool(effect="read")
def note(text):
    return f"noted: {text}"


def left(text):
    return [part for part in PRIVATE if part.lower() in text.lower()]


@pytest.mark.parametrize(
    "value",
    [
        CUSTOMER,
        json.dumps(CUSTOMER, indent=2),
        f"The record: {CUSTOMER}",
        {"name": "Ilse Varga", "email": "i@shop.test"},
        {"phone": "020 7946 0321", "name": "Varga, Ilse"},
        {"name": "Ilse Varga", "address": "14 Alder Row"},
        {"attendees": ["Bo Li", "Ilse Varga"]},
        {"user_name": "Ilse Varga"},
        {"customer": {"id": 1, "name": "Ilse Varga"}},
        {"passengers": [{"name": "Bo Li", "seat": {"row": 1}}, {"name": "Ilse Varga"}]},
        {"recipient": "Ilse Varga", "shipping_address": "14 Alder Row, Leeds, NC 28271"},
        {"fullName": "ilse varga", "address": {"line1": "14 Alder Row", "postal_code": 28271}},
        {"Vorname": "Ilse", "Nachname": "Varga", "Straße": "Alderweg 14", "PLZ": "28271"},
        {"first_names": ["Ilse"], "ssn": 447190212, "birth_date": "09/03/1984"},
        "Customer name: Ilse Varga, phone number: 020 7946 0321",
        "Name: Ilse Varga\nEmail: i@shop.test\nAddress: 14 Alder Row\n",
        "id,first_name,last_name,dob\n1,Ilse,Varga,1984-03-09\n",
        "| name | phone |\n| --- | --- |\n| Ilse Varga | 020 7946 0321 |\n",
        {"columns": ["id", "last_name"], "rows": [[1, "Varga"]]},
        "<firstName>Ilse</firstName><lastName>Varga</lastName>",
        "/find?first_name=Ilse&last_name=Varga",
        "Customer(first_name='Ilse', last_name='Varga')",
        {"full_name": " Ilse Varga ", "customer_name": "Bo & Ilse Varga (VIP)"},
        {"passenger_name": "VARGA/ILSE MS"},
        {"cardholder_name": "ILSE VARGA"},
        {"creditorName": "Ilse Varga", "mrn": "A4471902", "dob": "09-Mar-1984"},
        {"requester": {"name": "ilse varga"}},
        {"name": {"first": "Ilse", "last": "Varga"}},
        {"owners": [{"names": ["Ilse Varga"], "phone_numbers": [{"data": "02079460321"}]}]},
        {"telecom": [{"system": "phone", "value": "020 7946 0321"}], "tel": "020 7946 0322"},
        {"address": [{"line": ["14 Alder Row"], "postalCode": "28271"}]},
        {"address": "Flat 2, 14 Alder Row, Leeds"},
        {"address": "Rose Cottage, Alder Lane, Leeds"},
        "   id first_name last_name\n0   1        Zoë  de Varga\n1   2       Ilse      Berg",
        "From: Ilse Varga <i@shop.test>",
        "| Customer | Total |\n| --- | --- |\n| Ilse Varga | 3 |\n",
        " id | last_name \n----+-----------\n  1 | Varga\n(1 row)",
        "BEGIN:VCARD\r\nN:Varga;Bo;;;\r\nFN:Ilse Berg\r\nBDAY:19840309\r\nEND:VCARD",
        "BEGIN:VCARD\nFN;CHARSET=UTF-8:ilse\nADR;TYPE=home:;;14 Alder Row;Leeds;;28271\nEND:VCARD",
        {"street": "alder way 9"},
        {"address": "alder way 9, Leeds"},
        "street: alder hof 9\ncity: leeds",
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_personal_data_is_hidden_under_a_field_that_says_so(value):
    for carried in (value, json.dumps([value])):
        hidden = Redactor().value(carried)
        assert left(json.dumps(hidden)) == [], hidden
        assert Redactor().value(hidden) == hidden


@pytest.mark.parametrize(
    "value",
    [
        {"name": "Blue Kettle", "sku": "K-1", "seller": {"phone": None}},
        {"customer": {"id": 1}, "items": [{"name": "Blue Kettle"}]},
        {"name": "Grand Hotel", "phone": None, "zip": "28271"},
        {"type": "function", "name": "Lookup", "parameters": {"phone": {"type": "string"}}},
        {"first_name": {"type": "string", "description": "Given Name"}, "dob": {"format": "date"}},
        {
            "full_name": "shop/api",
            "file_name": "Report",
            "customer": "C-7",
            "phone": "iPhone 15 128",
        },
        {"address": "10.0.0.1:80", "ip_address": "10.0.0.2", "wallet_address": "0x52908400098527"},
        {"name": "Search", "description": "Find a customer by email", "line1": "2 cups flour"},
        {"name": "Weekly Report", "owner_email": None},
        {"name": "Welcome Series", "email_count": 4, "mobile": True},
        {"name": "Ethernet", "address": "10.0.0.1"},
        {"vendor": {"name": "Acme Widgets", "email": None}},
        {"shipping": {"name": "Standard Delivery"}, "driver_name": "postgres"},
        {"first_name": ["This field is required."], "street": "can't be blank"},
        {"phone": {"id": 1234567, "type": "cell"}, "contact": "Not Provided"},
        "Customer: Can I return it?\nUser: Hello Bob",
        {"dob": {"day": {"type": "integer", "minimum": 1}}, "year": 2020},
        {"dob": "", "year": 2020, "expiry": {"month": 3, "year": 2030}},
        "TP:4\nFN:12\nN: Sample Size\naddress: see page 9\nbirthday: 3 gifts",
        {"required": ["first_name", "last_name"], "last_name": "unknown"},
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_what_is_no_persons_stays(value):
    assert Redactor().value(value) == value


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [
        ("Li Brown", "Li's brown box left Lisbon, LI BROWN", "@'s brown box left Lisbon, @ @"),
        ("Li Brown", "i am li brown\nBrown", "i am @ @\n@"),
        (
            "May Will",
            "May, on May 20 or in May. Will you ask Will?",
            "@, on May 20 or in May. Will you ask @?",
        ),
        ("José O'Neil", json.dumps("O'Neil, José") + " ?q=Jos%C3%A9", '"@, @" ?q=@'),
        ("Ольга Ким", "Ольга и Кимоно", "@ и Кимоно"),
    ],
)
def test_a_name_is_then_hidden_wherever_it_stands_as_a_word(name, text, shown):
    redactor = Redactor()
    redactor.value({"full_name": name})
    assert stand_ins.IN_TEXT.sub("@", redactor.text(text)) == shown


@pytest.mark.parametrize(
    "value",
    [
        {"dob": {"day": 7, "month": 5, "year": 1976}},
        {"birthDate": {"exact": True, "year": "1976", "month": "May", "day": "07"}},
        {"birth_day": 7, "birth_month": 5, "birth_year": 1976},
        {"dobDay": "7", "dobMonth": "05", "year_of_birth": 1976},
        {"date_of_birth": [1976, 5, 7]},
        "dob:\n  day: 7\n  month: 5\n  year: 1976\n",
        "<dob><day>7</day><month>5</month><year>1976</year></dob>",
        "dob[day]=7&dob[month]=5&dob[year]=1976",
        "Person(dob=datetime.date(1976, 5, 7))",
    ],
    ids=lambda value: ascii(value)[:32],
)
def test_a_date_of_birth_is_hidden_part_by_part(value):
    for carried in (value, json.dumps([value])):
        hidden = Redactor().value(carried)
        assert not re.search("[57]|May", json.dumps(hidden)), hidden
        assert Redactor().value(hidden) == hidden
        assert Redactor({"personal": False}).value(carried) == carried


def test_the_parts_of_a_date_of_birth_can_be_allowed():
    value = {"dob": {"day": 7, "year": 1976}}
    assert Redactor({"allow": ["dob"]}).value(value) == value
    assert Redactor({"allow": ["year"]}).value(value)["dob"] == {
        "day": 98900989000001,
        "year": 1976,
    }


def test_stand_ins_keep_their_form():
    redactor = Redactor()
    hidden = redactor.value(CUSTOMER)
    assert redactor.text("Ilse Varga") == f"{hidden['first_name']} {hidden['last_name']}"
    assert hidden["first_name"].isalpha() and hidden["first_name"].istitle()
    assert re.fullmatch(r"\d+ \w+ Lane", hidden["address"]["street"])
    assert re.fullmatch(r"\d{5}", hidden["address"]["zip"])
    assert re.fullmatch(r"\+1 \d{3} \d{3} \d{4}", hidden["phone"])
    assert date.fromisoformat(hidden["dob"]).year > 1900
    iban = hidden["iban"].replace(" ", "")
    assert int("".join(str(int(each, 36)) for each in iban[4:] + iban[:4])) % 97 == 1
    assert hidden["address"]["city"] == "Leeds"
    assert redactor.value([28271, 442079460321]) == [98900989000001, 19895550001]


@pytest.mark.parametrize(
    ("kind", "likes"),
    [
        ("name", ["Mia", "MIA", "mia"]),
        ("street", ["1 A Road", "1+A+ROAD"]),
        ("postcode", ["28271", "00412", "N1 9GU"]),
        ("phone", ["+44 20 7946", "(212) 555-1234", "212.555.1234", "2125551234", "%2B4420"]),
        ("birth", ["1984-03-09", "09.03.1984", "9 March 1984", "March 9, 1984"]),
        ("iban", ["DE89 3704", "DE893704"]),
        ("identity", ["123-45-6789", "123456789", "X1234"]),
    ],
)
def test_each_stand_in_is_told_from_the_others_and_from_real_values(kind, likes):
    for like in likes:
        assert stand_ins.stand_ins_in(like.encode()) == []
        wanted = [StandIn(kind, n + 1) for n in range(min(1000, stand_ins.MOST.get(kind, 1000)))]
        text = json.dumps(",\n".join(each.spelled_as(like) for each in wanted))
        assert stand_ins.stand_ins_in(text.encode()) == wanted


def test_more_values_than_a_kind_has_stand_ins_stay_apart():
    people = [{"dob": str(date.fromordinal(720_000 + n))} for n in range(300)]
    assert len({date.fromisoformat(each["dob"]) for each in Redactor().value(people)}) == 300


def test_a_run_holds_no_customer_and_its_code_replays(path):
    @dejarun.agent
    def agent(message):
        found = customer()
        digits = re.sub(r"\D", "", found["phone"])
        name = f"{found['first_name']} {found['last_name'].upper()}"
        return note(f"{message} Dear {name}, of {found['address']['street']}: we call {digits}")

    assert "Ilse VARGA" in recorded(path, agent, "I am Ilse.")
    assert left(path.read_text()) == []
    assert replayed(path, agent) == lines(path, "end")[0]["result"]


def test_a_split_date_of_birth_replays_and_mixed_up_parts_diverge(path):
    born = dejarun.tool(effect="read")(lambda: {"dob": {"day": 7, "month": 5}})
    recorded(path, lambda: note({"birth_day": born()["dob"]["day"]}))
    assert replayed(path, lambda: note({"birth_day": born()["dob"]["day"]}))
    with diverges(path, "unrecorded_call"):
        note({"birth_day": born()["dob"]["month"]})


def greet():
    found = customer()
    return note(f"{found['first_name']} of {found['address']['street']}, on +1 212 867 5309")


def test_the_sample_of_these_rules_replays():
    said = replayed(REPO / "tests/fixtures/trace-3-personal.jsonl", greet)
    assert said == "noted: Belavrin of 1 Wexmarrow Lane, on +1 212 867 5309"


def test_a_mixed_up_name_diverges(path):
    recorded(path, lambda: note(customer()["first_name"]))
    for wrong in (
        lambda found: found["last_name"],
        lambda found: found["first_name"].upper(),
        lambda found: "Ilse",
    ):
        with diverges(path, "unrecorded_call"):
            note(wrong(customer()))


def test_a_name_in_the_code_that_a_customer_shares_replays(path):
    def work():
        return note("You are Ilse, at 14 Alder Row."), customer()["first_name"], note("Ilse, go")

    recorded(path, work)
    assert left(path.read_text()) == []
    assert replayed(path, work)[1] == "Ilse"


def test_a_divergence_that_a_stand_in_causes_names_the_allow_entry(path):
    def work():
        return note("local" if customer()["phone"].startswith("+44") else "abroad")

    recorded(path, work)
    with diverges(path, "unrecorded_call") as caught:
        work()
    assert re.search(r'redaction is the cause.*"allow": \[.*"phone"', str(caught.value))
    dejarun.configure(redact={"allow": ["phone", CUSTOMER["phone"]]})
    recorded(path, work)
    assert replayed(path, work) == "noted: local"


def test_a_blocked_write_is_not_blamed_on_redaction(path):
    send = dejarun.tool(effect="write")(lambda name: None)
    recorded(path, lambda: send(customer()["first_name"]))
    with diverges(path, "write_blocked") as caught:
        send(customer()["first_name"])
    assert "redaction" not in str(caught.value)


def test_it_can_be_turned_off_and_a_replay_then_keeps_it_off(path):
    def work():
        return note(customer()["last_name"])

    dejarun.configure(redact={"personal": False})
    recorded(path, work)
    dejarun.configure(redact={})
    assert read_trace(path).calls[0].result == CUSTOMER
    assert replayed(path, work) == "noted: Varga"


@needs_shared
def test_public_runs_replay_and_hold_no_name_or_street(tmp_path):
    from tests.support import tau

    with chat_model(tau.next_answer) as model:
        for number, run in enumerate(tau.runs()[::20]):
            tau.record(run, path := tmp_path / f"runs/{number}.jsonl", model.url)
            assert tau.people_left(run, path) == []
            replayed(path, tau.converse, dry_run=True)
    ran = Project(tmp_path).run("traces", "scan", "runs")
    assert ran.status == 0, ran.text
