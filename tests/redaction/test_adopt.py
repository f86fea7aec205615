"""Stand-ins in a result that a trial borrows from another trace."""

from dejarun.redaction.redactor import Redactor


def test_borrowed_stand_ins_differ_from_the_trials_own_and_keep_their_spelling():
    redactor = Redactor()
    redactor.value({"to": "ann@shop.test", "card": "4111111111111111", "pin": 1234})
    theirs = {
        "user1@redacted.example": "/u?mail=user1%40redacted.example",
        "card": "4000 0098 9000 0014",
        "pin": 98900989000001,
    }
    assert redactor.adopt(theirs, "a") == {
        "user2@redacted.example": "/u?mail=user2%40redacted.example",
        "card": "4000 0098 9000 0022",
        "pin": 98900989000002,
    }
    assert redactor.text("bob@shop.test") == "user3@redacted.example"


def test_a_stand_in_is_one_value_within_its_trace_only():
    redactor = Redactor()
    got = [redactor.adopt("redacted-7-secret", source) for source in "aba"]
    assert got == ["redacted-1-secret", "redacted-2-secret", "redacted-1-secret"]
