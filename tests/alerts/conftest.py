from contextlib import closing

import pytest

from tests.support.database import database
from tests.support.http import serve
from tests.support.oncall import OnCall

__all__ = ["database"]


@pytest.fixture
def inbox():
    with serve(lambda request: "ok") as server:
        server.bodies = lambda path="/": [
            request.json for request in server.requests if request.path.startswith(path)
        ]
        server.news = lambda path="/": [(one["case"], one["reason"]) for one in server.bodies(path)]
        server.entry = lambda type="webhook", path="/", **keys: {
            "type": type,
            "url": server.url + path,
            **keys,
        }
        yield server


@pytest.fixture
def oncall(tmp_path, database):
    with closing(OnCall(tmp_path, database)) as deployment:
        yield deployment
