"""The live pages on a loopback port, and a browser to look at them."""

import shutil
from contextlib import contextmanager

import pytest

from dejarun.daemon.web import create_app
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
