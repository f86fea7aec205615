import pytest

from tests.support.cli import Project
from tests.support.http import serve


@pytest.fixture
def hook():
    with serve(lambda request: "ok") as server:
        server.news = lambda: [(r.json["case"], r.json["reason"]) for r in server.requests]
        yield server


@pytest.fixture
def carrier():
    with serve(lambda request: {"eta": "noon"}) as server:
        yield server


@pytest.fixture
def project(tmp_path, hook, carrier):
    """A canary of two cases with their baselines, and a webhook."""
    cases = [{"name": name, "url": f"{carrier.url}/{name}", "robots": False} for name in "ab"]
    config = {"alerts": [{"type": "webhook", "url": hook.url, "report": True}]}
    made = Project(tmp_path, {"config.yaml": config, "canaries/carrier.yaml": {"cases": cases}})
    recorded = made.run("canary", "record")
    assert recorded.status == 0, recorded.text
    return made
