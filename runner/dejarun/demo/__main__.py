"""Serves the demo's world at the address that the bundled config.yaml expects."""

from contextlib import suppress
from threading import Event
from urllib.parse import urlsplit

from dejarun.demo.tools import DEFAULT_URL
from dejarun.demo.world import open_world

with open_world(urlsplit(DEFAULT_URL).port or 0) as world, suppress(KeyboardInterrupt):
    print(
        f"The shop, carrier and scripted model are at {world.url}. Ctrl-C stops them.", flush=True
    )
    Event().wait()
