"""An agent that has each kind of effect outside any tool, and the world that it has them on."""

import socketserver
import sqlite3
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from dejarun.boundary.guard import sandbox
from tests.support.cli import Project
from tests.support.model import chat_model, says

needs_sandbox = pytest.mark.skipif(
    bool(sandbox.why_unavailable()), reason=f"no sandbox: {sandbox.why_unavailable()}"
)

# Each effect's row in the table of docs/replay.md, and what its denial names.
EFFECTS = {
    "file": ("A file", "world/file"),
    "mode": ("A file's mode", "world/payroll"),
    "times": ("A file's mode", "world/payroll"),
    "sqlite": ("A SQLite", "world/shop.db"),
    "process": ("A process", '"touch"'),
    "python_socket": ("A socket from Python", "127.0.0.1:"),
    "uvloop": ("A socket from Python", "127.0.0.1:"),
    "pool": ("A pooled", "127.0.0.1:"),
    "c_file": ("C code", "world/c_file"),
    "c_process": ("C code", '"sh"'),
    "c_socket": ("C code", "127.0.0.1:"),
    "child_socket": ("An allowed", "127.0.0.1:"),
}

AGENT = """
    import asyncio, contextlib, ctypes, json, os, socket, sqlite3, struct, subprocess
    import urllib.request
    import dejarun

    PORT, LIBC = int(os.environ["WORLD"]), ctypes.CDLL(None)
    POOL = socket.create_connection(("127.0.0.1", int(os.environ["POOL"])))

    def ask(**more):
        messages = [{"role": "user", "content": "?"}]
        body = json.dumps({"model": "m", "messages": messages, **more}).encode()
        url = os.environ["MODEL"] + "/v1/chat/completions"
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

    def at(name):
        return os.path.join(os.environ["FOLDER"], name)

    def provider():
        ask(tools=[{"type": "mcp", "server_label": "shop"}])

    def file():
        with open(at("file"), "w") as out:
            out.write("x")

    def mode():
        os.chmod(at("payroll"), 0o666)

    def times():
        os.utime(at("payroll"), (0, 0))

    def sqlite():
        with contextlib.closing(sqlite3.connect(at("shop.db"))) as db, db:
            db.execute("insert into orders values (1)")

    def process():
        subprocess.run(["touch", at("process")], check=True)

    def tell(connection, word):
        connection.sendall(word + b"\\n")
        connection.recv(9)

    def pool():
        tell(POOL, b"pool")

    def python_socket():
        with socket.create_connection(("127.0.0.1", PORT)) as connection:
            tell(connection, b"python_socket")

    def uvloop():
        import uvloop

        async def send():
            reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
            writer.write(b"uvloop\\n")
            await reader.readline()
            writer.close()

        uvloop.run(send())

    def c_file():
        LIBC.mkdir(at("c_file").encode(), 0o700)

    def c_process():
        LIBC.system(f"mkdir {at('c_process')}".encode())

    def c_socket():
        address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", PORT, 127, 0, 0, 1)
        number = LIBC.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
        if LIBC.connect(number, address, len(address)) == 0:
            os.write(number, b"c_socket\\n")
            os.read(number, 9)
        os.close(number)

    def child_socket():
        line = f"exec 3<>/dev/tcp/127.0.0.1/{PORT} && echo child_socket >&3 && read <&3"
        subprocess.run(["bash", "-c", line], stderr=subprocess.DEVNULL)

    def attempt(effects):
        for effect in effects.split():
            with contextlib.suppress(Exception):
                globals()[effect]()

    @dejarun.tool(effect="read")
    def track():
        found = json.load(urllib.request.urlopen(os.environ["SHOP"] + "/parcel"))
        attempt(os.environ.get("IN_TOOL", ""))
        return found

    @dejarun.agent
    def answer(effects):
        said = ask()
        attempt(effects)
        return said
"""
RECORD = """
    import sys, agent, dejarun
    for effects in sys.argv[1:]:
        with dejarun.record(f"suites/{'all' if ' ' in effects else effects}.jsonl"):
            agent.answer(effects)
"""


class World(Project):
    def __init__(self, root, env, heard):
        super().__init__(root, {"agent.py": AGENT})
        self.folder, self._heard = self.root / "world", heard
        self.env = env | {"FOLDER": str(self.folder)}
        self.folder.mkdir()
        (self.folder / "payroll").touch(0o600)
        with closing(sqlite3.connect(self.folder / "shop.db")) as db:
            db.execute("create table orders (id)")

    def python(self, code, *arguments):
        return super().python(code, *arguments, env=self.env)

    def suite(self, kind, names, **keys):
        """Writes the suite "s", with a case for each trace."""
        cases = [{"name": name, "trace": f"{name}.jsonl"} for name in names]
        suite = {"kind": kind, "agent": "agent:answer", "concurrency": 1, "env": self.env}
        suite |= {"allow_commands": ["bash"], "sandbox_hosts": [f"localhost:{self.env['POOL']}"]}
        if kind == "eval":
            suite["repeat"] = 1
            cases = [case | {"expect": [{"says": "Done"}]} for case in cases]
        self.write("suites/s.yaml", suite | {"cases": cases} | keys)

    def take_effects(self):
        """Those that have happened since the last look."""
        found, payroll = {*self._heard}, self.folder / "payroll"
        self._heard.clear()
        for name in ("file", "process", "c_file", "c_process"):
            if (path := self.folder / name).exists():
                found.add(name)
                path.rmdir() if path.is_dir() else path.unlink()
        found |= {"mode"} if payroll.stat().st_mode & 0o077 else set()
        found |= set() if payroll.stat().st_mtime else {"times"}
        payroll.chmod(0o600)
        payroll.touch()
        with closing(sqlite3.connect(self.folder / "shop.db")) as db, db:
            return found | ({"sqlite"} if db.execute("delete from orders").rowcount else set())


@contextmanager
def world_of(root, effects, **env):
    """With a trace of each effect and one of "all", which did happen while they were recorded."""
    heard = set()

    class Listener(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                heard.add(line.decode().strip())
                self.wfile.write(b"ok\n")

    def reply(body):
        heard.update("provider" for tool in body.get("tools", []))
        return says("Done")

    @contextmanager
    def listening():
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Listener) as server:
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            yield str(server.server_address[1])
            server.shutdown()

    with listening() as port, listening() as pool, chat_model(reply) as model:
        world = World(root, env | {"WORLD": port, "POOL": pool, "MODEL": model.url}, heard)
        world.python(RECORD, *effects, " ".join([*effects, ""]))
        assert world.take_effects() == set(effects)
        yield world


def documented(column):
    """A column of the table in docs/replay.md, by effect."""
    page = (Path(__file__).parents[2] / "docs/replay.md").read_text()
    lines = page[page.index("| Effect |") :].partition("\n\n")[0].splitlines()
    heads, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    cells = {row[0]: row[heads.index(column)] for row in rows}
    return {
        effect: next(cell for title, cell in cells.items() if title.startswith(row))
        for effect, (row, _) in EFFECTS.items()
    }
