"""Start a real model with a script that takes SIZE QUANTISATION PORT and serves on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

_START_SECONDS = 900  # the first start may download and convert the model


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def local_model(script, quantisation, port):
    """Yields the base URL."""
    command = [script, "360M", quantisation, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(server, f"http://127.0.0.1:{port}/health")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def _wait_until_ready(server, url):
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return
        time.sleep(1)
    raise RuntimeError(f"{' '.join(server.args)} did not start a model. Run it to see why.")
