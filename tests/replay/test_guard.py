import asyncio
import socket
from contextlib import suppress

import pytest

import dejarun
from tests.support.runs import diverges, recorded, replayed


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def datagram(address):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"x", address)


@pytest.mark.parametrize(
    "reach",
    [
        lambda address: socket.create_connection(address).close(),
        lambda address: asyncio.run(asyncio.open_connection(*address)),
        datagram,
    ],
    ids=["socket", "asyncio", "datagram"],
)
def test_a_socket_fails_the_replay_even_if_the_error_is_swallowed(path, listener, reach):
    recorded(path, int)
    with diverges(path, "network_blocked") as caught, suppress(Exception):
        reach(listener.getsockname())
    assert f"127.0.0.1:{listener.getsockname()[1]}" in str(caught.value)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_the_same_client_inside_a_tool_replays_and_the_guard_ends_with_the_block(path, listener):
    @dejarun.tool(effect="read")
    def ping() -> str:
        socket.create_connection(listener.getsockname()).close()
        return "up"

    assert [recorded(path, ping), replayed(path, ping), ping()] == ["up"] * 3
    for _ in range(2):
        listener.accept()[0].close()
    with pytest.raises(BlockingIOError):
        listener.accept()
