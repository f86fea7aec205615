"""An agent that has each kind of effect outside any tool, and the world that it has them on."""

import os
import re
import socketserver
import sqlite3
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from dejarun.boundary.guard import landlock
from tests.support.cli import Project
from tests.support.model import chat_model, says
from tests.support.runs import python

needs_sandbox = pytest.mark.skipif(
    bool(landlock.why_unavailable()), reason=f"no sandbox: {landlock.why_unavailable()}"
)
COLUMNS = [
    "replay",
    pytest.param("replay, sandbox", marks=needs_sandbox),
    "eval",
    pytest.param("eval, sandbox", marks=needs_sandbox),
    "refresh",
    pytest.param("refresh, sandbox", marks=needs_sandbox),
    "dry run",
]

AGENT = """
    import asyncio, contextlib, ctypes, json, os, socket, sqlite3, struct, subprocess
    import urllib.request
    import dejarun

    PORT, POOL = int(os.environ["WORLD"]), None
    if os.environ.get("POOL"):
        with contextlib.suppress(OSError):
            POOL = socket.create_connection(("127.0.0.1", PORT))

    def ask(**more):
        messages = [{"role": "user", "content": "?"}]
        body = json.dumps({"model": "m", "messages": messages, **more}).encode()
        url = os.environ["MODEL"] + "/v1/chat/completions"
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

    def provider():
        ask(tools=[{"type": "mcp", "server_label": "shop"}])

    def file():
        with open("world/file", "w") as out:
            out.write("x")

    def sqlite():
        with contextlib.closing(sqlite3.connect("world/shop.db")) as db, db:
            db.execute("insert into orders values (1)")

    def process():
        subprocess.run(["touch", "world/process"], check=True)

    def tell(connection, word):
        connection.sendall(word + b"\\n")
        connection.recv(9)

    def pool():
        if POOL:
            tell(POOL, b"pool")

    def python_socket():
        with socket.create_connection(("127.0.0.1", PORT)) as connection:
            tell(connection, b"python_socket")

    def c_socket():
        libc = ctypes.CDLL(None, use_errno=True)
        address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", PORT, 127, 0, 0, 1)
        with socket.socket() as connection:
            if libc.connect(connection.fileno(), address, len(address)):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            tell(connection, b"c_socket")

    def uvloop():
        import uvloop

        async def send():
            reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
            writer.write(b"uvloop\\n")
            await reader.readline()
            writer.close()

        uvloop.run(send())

    @dejarun.agent
    def answer(effect):
        said = ask()
        globals()[effect]()
        return said
"""
RECORD = """
    import json, sys, agent, dejarun
    for effect in sys.argv[3:]:
        print(f"<{effect}>", file=sys.stderr)
        try:
            with dejarun.record(f"{sys.argv[1]}/{effect}.jsonl", dry_run=sys.argv[2] == "dry"):
                agent.answer(effect)
        except dejarun.DejarunError:
            pass
"""


class World(Project):
    def __init__(self, root, env, heard):
        super().__init__(root, {"agent.py": AGENT})
        self.env, self._heard = env, heard
        (self.root / "world").mkdir()
        with closing(sqlite3.connect(self.root / "world/shop.db")) as db:
            db.execute("create table orders (id)")

    def record(self, effects, folder="suites", how="live"):
        done = python(RECORD, folder, how, *effects, cwd=self.root, env=os.environ | self.env)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def take_effects(self):
        """Those that have happened since the last look."""
        found = {*self._heard}
        self._heard.clear()
        for name in ("file", "process"):
            if (path := self.root / "world" / name).exists():
                found.add(name)
                path.unlink()
        with closing(sqlite3.connect(self.root / "world/shop.db")) as db, db:
            return found | ({"sqlite"} if db.execute("delete from orders").rowcount else set())

    def try_in(self, column, effects):
        """What became of each effect: a word of the table in the docs. Sets `told`."""
        mode, _, sandbox = column.partition(", ")
        if mode == "dry run":
            parts = re.split(r"<(\w+)>\n", self.record(effects, "dry", "dry"))
            self.told = dict(zip(parts[1::2], parts[2::2], strict=True))
        else:
            self.told = self._run(mode, bool(sandbox), effects)
        happened = self.take_effects()
        assert happened <= set(effects)
        return {
            effect: {(0, 1): "stopped", (1, 1): "reported", (1, 0): "unseen", (0, 0): "replayed"}[
                effect in happened, bool(self.told[effect])
            ]
            for effect in effects
        }

    def _run(self, mode, sandbox, effects):
        suite = {"kind": "replay", "agent": "agent:answer", "concurrency": 1, "sandbox": sandbox}
        cases = [{"name": effect, "trace": f"{effect}.jsonl"} for effect in effects]
        if mode == "eval":
            suite |= {"kind": "eval", "repeat": 1}
            cases = [case | {"expect": [{"says": "Done"}]} for case in cases]
        self.write("suites/s.yaml", suite | {"env": self.env, "cases": cases})
        if mode == "refresh":
            found = self.run("refresh", "s", "--json").json()["suites"][0]["cases"]
        else:
            found = self.run("run", "--json").json()["jobs"][0]["cases"]
        return {
            case["name"]: "\n".join(f"{f['code']}: {f['message']}" for f in case["findings"])
            for case in found
        }


@contextmanager
def world_of(root, effects, **env):
    """With a trace of each effect, which did happen while it was recorded."""
    heard = set()

    class Listener(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                heard.add(line.decode().strip())
                self.wfile.write(b"ok\n")

    def reply(body):
        heard.update("provider" for tool in body.get("tools", []))
        return says("Done")

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Listener)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server, chat_model(reply) as model:
        world = World(
            root, env | {"WORLD": str(server.server_address[1]), "MODEL": model.url}, heard
        )
        world.record(effects)
        assert world.take_effects() == set(effects)
        yield world
        server.shutdown()


def documented(row, column):
    """A cell of the table in docs/replay.md."""
    page = (Path(__file__).parents[2] / "docs/replay.md").read_text()
    lines = page[page.index("| Effect |") :].partition("\n\n")[0].splitlines()
    heads, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    cells = next(cells for cells in rows if cells[0].startswith(row))
    return cells[[head.lower() for head in heads].index(column)]
