"""Connections that a run uses outside any tool, through a client that no hook sees."""

import asyncio
import socket
from urllib.parse import urlsplit

import httpx
import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.model import chat_model, says


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def connect(port):
    socket.create_connection(("localhost", port)).close()


def connect_async(port):
    async def reach():
        (await asyncio.open_connection("localhost", port))[1].close()

    asyncio.run(reach())


@pytest.mark.parametrize("client", [connect, connect_async])
def test_with_no_model_call_the_trace_is_incomplete_and_one_warning_says_why(
    path, port, caplog, client
):
    for _ in range(2):
        with dejarun.record(path):
            client(port)
    trace = read_trace(path)
    assert (trace.status, trace.end.unseen) == ("incomplete", [f"localhost:{port}"])
    (warning,) = caplog.messages
    assert f"localhost:{port}" in warning
    assert 'effect="model"' in warning


def test_a_later_run_that_uses_the_same_connection_says_so_too(path, port):
    with dejarun.record(path):
        kept = socket.create_connection(("localhost", port))
    with kept, dejarun.record(path):
        kept.sendall(b"ask")
    assert read_trace(path).end.unseen == [f"localhost:{port}"]


def test_those_of_tools_and_hooked_clients_are_not_listed(path, port):
    asked = [{"role": "user", "content": "Hello."}]
    with chat_model(lambda body: says("Fine.")) as model, dejarun.record(path):
        httpx.post(f"{model.url}/v1/chat/completions", json={"model": "m", "messages": asked})
        dejarun.tool(effect="read")(connect)(urlsplit(model.url).port)
        connect(port)
    trace = read_trace(path)
    assert (trace.status, trace.end.unseen) == ("ok", [f"localhost:{port}"])
