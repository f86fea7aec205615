import sys

import pytest

from tests.support.model import chat_model
from tests.workflow.desk import Desk, shop_model


@pytest.fixture
def desk(tmp_path, monkeypatch):
    # An edit within the second that keeps the file's size would otherwise go unseen.
    (tmp_path / "__pycache__").touch()
    with chat_model(lambda body: made.reply(body)) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        made = Desk(tmp_path, model)
        made.reply = shop_model
        yield made
    if module := sys.modules.pop("shop", None):
        module.CLIENT.close()
