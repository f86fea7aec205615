"""What the person on call is told of an eval whose drift is open, and what they can do."""

import shlex

from tests.report.browsing import client_of
from tests.support.http import Response
from tests.support.model import calls, says

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))


def test_drift_hides_no_refused_key_and_is_accepted_and_undone(shop, kept_workers):
    def night(answer):
        shop.script(answer)
        return shop.evaluate()

    def alerts():
        return {one["topic"]: one for one in shop.run("alerts", "list", "--json").json()["alerts"]}

    trace = shop.record(SEARCH)
    shop.suite({"trace": trace, "turns": 1, "expect": [{"calls": "search_orders"}]}, repeat=10)
    for answer in [SEARCH] * 2:
        night(answer)
    assert "found no change" in shop.run("alerts", "accept", "*").err
    for answer in [says("Goodbye.")] * 2:
        night(answer)
    assert "found no change" in shop.run("alerts", "accept", "*/parcel").err
    accept = shlex.split(alerts()["drift"]["accept"])[1:]

    night(Response({"error": {"message": "Incorrect API key provided"}}, 401))
    assert "Incorrect API key" in alerts()["verdict"]["findings"][0]["message"]
    with shop.runner() as runner:
        assert "Incorrect API key" in runner.report().headline
        page = client_of(runner.deployment, runner.store).get("/runs/5").text
    assert "because of drift" not in page

    assert shop.run(*accept, "--by", "noor").status == 0
    assert set(alerts()) == {"verdict"}
    assert not any(each.is_drift for each in night(says("Goodbye.")).findings)
    assert "The model: accepted. The change in live was accepted by noor." in shop.run("report").out
    assert shop.run("alerts", "undo", "live").status == 0
    assert set(alerts()) == {"drift"}
    assert any(each.is_drift for each in night(says("Goodbye.")).findings)

    # The first message's command names a drop that ends, and so does not accept the next one.
    for answer in [SEARCH] * 4:
        night(answer)
    assert alerts() == {}
    for answer in [says("Goodbye.")] * 2:
        night(answer)
    assert "has ended since" in shop.run(*accept).err
    assert set(alerts()) == {"drift"}
    assert (shop.run("alerts", "accept", "*").status, alerts()) == (0, {})
