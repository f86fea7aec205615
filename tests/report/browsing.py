"""The live pages on a loopback port, and a browser to look at them."""

import shutil
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient

from dejarun.daemon.web import Tokens, create_app
from tests.report.history import MORNING
from tests.support.asgi import serve_app

_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def serving(history, **options):
    app = create_app(lambda: history.deployment, history.store, clock=lambda: MORNING, **options)
    return serve_app(app, lifespan="off")


def token_of(deployment):
    return Tokens(lambda: deployment).reader


def client_of(deployment, store, **options):
    """The pages in this process, signed in with the best token that there is."""
    tokens = Tokens(lambda: deployment)
    app = create_app(lambda: deployment, store, tokens=tokens, **options)
    bearer = {"authorization": f"Bearer {tokens.admin or tokens.reader}"}
    return TestClient(app, "http://127.0.0.1", headers=bearer)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()
