import pytest

import dejarun
from tests.support.runs import diverges, recorded, replayed


@dejarun.tool(effect="read")
def customer(number: int) -> str:
    return ["mia@shop.com", "bo@shop.com"][number]


@dejarun.tool(effect="write")
def mail(to: str, copy: str = "") -> str:
    return f"sent to {to}"


def test_an_address_from_a_tool_travels_as_its_stand_in(path):
    def work():
        return mail(customer(0).upper().lower())

    recorded(path, work)
    assert replayed(path, work, dry_run=True) == "sent to user1@redacted.example"


def test_a_wrong_customer_bug_survives_redaction(path):
    recorded(path, lambda: mail([customer(0), customer(1)][0]))
    with diverges(path, "unrecorded_call", dry_run=True):
        mail([customer(0), customer(1)][1])


@pytest.mark.parametrize("made_up", ["test@example.com", "mia@shop.com"])
def test_a_made_up_address_does_not_pass_for_the_customers(path, made_up):
    recorded(path, lambda: mail(customer(0)))
    with diverges(path, "unrecorded_call", dry_run=True) as caught:
        customer(0)
        mail(made_up)
    assert "Only redacted values differ" in str(caught.value)
    assert made_up not in str(caught.value)


def test_a_made_up_address_does_not_pass_for_the_one_in_the_input(path):
    recorded(path, dejarun.agent(name="a")(lambda address: mail(address)), "mia@shop.com")
    changed = dejarun.agent(name="a")(lambda address: mail("test@example.com"))
    with pytest.raises(dejarun.Divergence):
        replayed(path, changed, dry_run=True)


def test_a_value_that_the_agent_sent_first_binds_and_is_restored(path):
    recorded(path, mail, "ops@shop.com")
    assert replayed(path, lambda: mail("ops@shop.com"), dry_run=True) == "sent to ops@shop.com"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["a@shop.com", "b@shop.com"], ["a@shop.com", "a@shop.com"]),
        (["a@shop.com", "a@shop.com"], ["a@shop.com", "b@shop.com"]),
    ],
)
@pytest.mark.parametrize("send", [lambda pair: mail(*pair), lambda pair: list(map(mail, pair))])
def test_binding_is_one_to_one(path, send, before, after):
    recorded(path, send, before)
    with pytest.raises(dejarun.Divergence):
        replayed(path, lambda: send(after), dry_run=True)
