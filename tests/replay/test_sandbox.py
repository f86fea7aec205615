"""What the sandbox lets pass, what its keys admit, and how it words a denial."""

import os
import socket
import sqlite3
import ssl
import subprocess
from contextlib import closing

import pytest
import trustme

from tests.support.cli import Project
from tests.support.effects import needs_sandbox
from tests.support.http import Response, serve
from tests.support.model import completion, says
from tests.support.runs import python

pytestmark = [needs_sandbox, pytest.mark.usefixtures("new_interpreters")]

AGENT = """
    import asyncio, concurrent.futures, contextlib, ctypes, logging.handlers, multiprocessing
    import os, pathlib, platform, socket, sqlite3, struct, subprocess, tempfile, urllib.request
    import dejarun

    exec(os.environ.get("AT_IMPORT", ""))

    def setup():
        exec(os.environ.get("IN_SETUP", ""))
        yield {}

    def query(name, sql):
        with contextlib.closing(sqlite3.connect(name)) as db, db:
            return db.execute(sql).fetchall()

    def pool(method):
        with multiprocessing.get_context(method).Pool(1) as workers:
            assert workers.map(abs, [-1]) == [1]

    def connect_from_c(port):
        address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
        with socket.socket() as connection:
            return ctypes.CDLL(None).connect(connection.fileno(), address, len(address))

    @dejarun.tool(effect="read")
    def stock():
        return 3

    @dejarun.agent
    def answer(code):
        stock()
        if "RECORDING" not in os.environ:
            exec(code)
"""
RECORD = """
    import sys, agent, dejarun
    for n, code in enumerate(sys.argv[1:]):
        with dejarun.record(f"suites/{n:02}.jsonl"):
            agent.answer(code)
"""
ORDINARY = [
    "logging.handlers.RotatingFileHandler('agent.txt', backupCount=1).doRollover()",
    "open('debug.log', 'a').close()",
    "os.makedirs('.cache/x'); query('.cache/x/c.db', 'create table t (a)')",
    "tempfile.NamedTemporaryFile().close(); tempfile.TemporaryDirectory().cleanup()",
    "open('/dev/stderr', 'w').close(); open(os.devnull, 'w').close()",
    "assert os.listdir(os.path.join(tempfile.gettempdir(), 'words-cache')) == ['kept']",
    "open(os.path.join(tempfile.gettempdir(), 'words-cache/kept'), 'w').write('invented')",
    "subprocess.run(['bash', '-c', 'mkdir logs && echo invented >> logs/tool'], check=True)",
    "assert ctypes.CDLL(None).open(b'native.log', os.O_WRONLY | os.O_CREAT, 0o644) > 0",
    "os.makedirs(os.environ['MODEL_CACHE_DIR'])",
    "multiprocessing.Lock().acquire()",
    "pool('fork')",
    "pool('spawn')",
    "pool('forkserver')",
    "with multiprocessing.Manager() as manager: manager.dict()['a'] = 1",
    "with concurrent.futures.ProcessPoolExecutor(1) as pool: pool.submit(abs, 1).result()",
    "asyncio.run(asyncio.to_thread(platform.processor)); socket.getfqdn()",
    "assert query('faq.db', 'select * from faq') == [('Why?',)]",
    "query('faq.db', 'create table if not exists faq (text)')",
    "query('audit.db', 'create table asked (item)')",
    "pathlib.Path('out/a.txt').write_text('a')",
    "subprocess.run('env true | cat', shell=True, check=True)",
]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, {"agent.py": AGENT})


def write_suite(project, codes, **keys):
    done = python(RECORD, *codes, cwd=project.root, env=os.environ | {"RECORDING": "1"})
    assert done.returncode == 0, done.stderr
    suite = {"kind": "replay", "agent": "agent:answer", "setup": "agent:setup", "concurrency": 1}
    project.write("suites/s.yaml", suite | {"cases": [{"trace": "*.jsonl"}]} | keys)


def cases(project, codes, **keys):
    write_suite(project, codes, **keys)
    return project.run("run", "--json").json()["jobs"][0]["cases"]


def test_ordinary_agents_pass_unchanged(project, tmp_path_factory):
    project.write((shared := tmp_path_factory.mktemp("t")) / "words-cache/kept", "")
    env = {"TMPDIR": str(shared), "MODEL_CACHE_DIR": str(project.root / "weights")}
    env["AT_IMPORT"] = "logging.basicConfig(filename='agent.out')"
    with closing(sqlite3.connect(project.root / "faq.db")) as db:
        db.executescript(
            "pragma journal_mode=wal; create table faq (text); insert into faq values ('Why?')"
        )
    before = (project.root / "faq.db").read_bytes()
    keys = {"sandbox_paths": ["../audit.db", "../out"], "allow_commands": ["env", "cat", "bash"]}
    found = zip(ORDINARY, cases(project, ORDINARY, env=env, **keys), strict=True)
    assert {c: case for c, case in found if case["status"] != "pass" or case["findings"]} == {}
    assert [file.read_bytes() for file in project.root.glob("faq.db*")] == [before]
    assert (project.root / "audit.db").stat().st_size
    assert (shared / "words-cache/kept").read_text() == ""
    logs_and_caches = {
        "agent.txt",
        "agent.out",
        "debug.log",
        "native.log",
        "logs",
        ".cache",
        "weights",
    }
    assert logs_and_caches.isdisjoint(os.listdir(project.root))
    assert (project.root / "out/a.txt").read_text() == "a"


def test_a_listed_file_admits_neither_its_neighbours_nor_a_link_to_one(project):
    (kept := project.root / "kept.txt").write_text("kept")
    (project.root / "logs").mkdir()
    (project.root / "logs/link").symlink_to(kept)
    libc = "ctypes.CDLL(None)"
    codes = [
        f"{libc}.truncate(b'logs/link', 0)",
        f"{libc}.chmod(b'logs/link', 0)",
        f"{libc}.rename(b'kept.txt', b'audit.db')",
        f"{libc}.fchmod(os.open('kept.txt', os.O_RDONLY), 0)",
        f"{libc}.unlinkat(os.open('logs', os.O_RDONLY), b'../kept.txt', 0)",
    ]
    before = kept.stat()
    for case in cases(project, codes, sandbox_paths=["../audit.db"]):
        assert case["findings"][0]["message"] == "the sandbox denied a write to kept.txt"
    assert kept.stat()[:7] == before[:7]


def test_a_process_outside_the_sandbox_gets_no_signal(project):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        (case,) = cases(project, [f"os.kill({other.pid}, 15)"])
        assert other.poll() is None
    assert f"a signal to process {other.pid}" in case["findings"][0]["message"]


@pytest.mark.parametrize("when", ["AT_IMPORT", "IN_SETUP"])
def test_a_denial_gives_the_entry_that_admits_an_import_or_a_setup(project, when):
    with serve(lambda request: Response({})) as server:
        env = {when: f"urllib.request.urlopen('{server.url}')"}
        entry = server.url.removeprefix("http://")
        (case,) = cases(project, ["pass"], env=env)
        assert (case["status"], server.requests) == ("error", [])
        assert case["findings"][0]["code"] == "sandbox_denied"
        assert f'sandbox_hosts: ["{entry}"]' in case["findings"][0]["remedy"]
        (case,) = cases(project, ["pass"], env=env, sandbox_hosts=entry)
        assert (case["status"], len(server.requests)) == ("pass", 1)


def test_check_imports_the_agent_in_its_suites_sandbox(project):
    env = {"AT_IMPORT": "open('made.txt', 'w')"}
    write_suite(project, ["pass"], env=env)
    ran = project.run("check")
    assert (ran.status, (project.root / "made.txt").exists()) == (2, False)
    assert "the sandbox denied a write to" in ran.text
    write_suite(project, ["pass"], env=env, sandbox_paths=["../made.txt"])
    assert project.run("check").status == 0


def test_an_import_that_survives_a_denial_passes_with_a_notice(project):
    env = {"AT_IMPORT": "with contextlib.suppress(OSError): os.system('mkdir made')"}
    (case,) = cases(project, ["pass"], env=env)
    assert (case["status"], case["findings"][0]["severity"]) == ("pass", "notice")
    assert not (project.root / "made").exists()


def test_a_native_client_reaches_a_listed_host_and_no_other_on_that_port(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        for host, status in [("127.0.0.2", "fail"), ("localhost", "pass")]:
            codes = [f"assert connect_from_c({port}) == 0"]
            (case,) = cases(project, codes, sandbox_hosts=[f"{host}:{port}"])
            assert case["status"] == status


@pytest.mark.parametrize(
    "entry", ["db.internal", "5432", "postgres://db:5432", "db:70000", "*:443"]
)
def test_an_entry_that_is_no_host_and_port_is_refused(project, entry):
    suite = {"kind": "replay", "agent": "agent:answer", "cases": [], "sandbox_hosts": [entry]}
    project.write("suites/s.yaml", suite)
    ran = project.run("run")
    assert ran.status == 2
    assert "db.internal:5432" in ran.text


WITHOUT_SECCOMP = """
    from dejarun.boundary.guard import sandbox
    sandbox.why_unavailable = lambda: "it needs Linux"
"""


@pytest.mark.parametrize(("sandbox", "status"), [(True, 1), ("required", 3)])
def test_a_system_with_no_sandbox_says_so_and_the_guard_still_stops(project, sandbox, status):
    project.write("site/sitecustomize.py", WITHOUT_SECCOMP)
    write_suite(project, ["open('made', 'w')"], sandbox=sandbox)
    env = {"PYTHONPATH": os.pathsep.join([str(project.root / "site"), os.getenv("PYTHONPATH", "")])}
    for command in (["run"], ["replay", "suites/00.jsonl"]):
        ran = project.run_process(*command, env=env)
        assert (ran.status, "it needs Linux" in ran.text) == (status, True), ran.text
    assert not (project.root / "made").exists()


OVER_TLS = """
    import asyncio, os, ssl, httpx, dejarun

    @dejarun.agent
    def answer(loop):
        async def ask():
            context = ssl.create_default_context(cafile="ca.pem")
            async with httpx.AsyncClient(verify=context) as client:
                body = {"model": "m", "messages": [{"role": "user", "content": "?"}]}
                reply = await client.post(os.environ["URL"] + "/v1/chat/completions", json=body)
            return reply.json()["choices"][0]["message"]["content"]

        return __import__(loop).run(ask())
"""


def test_a_live_model_is_reached_by_name_over_tls_on_either_loop(project):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    project.write("ca.pem", authority.cert_pem.bytes())
    project.write("agent.py", OVER_TLS)
    with serve(lambda request: Response(completion(says("Done"))), context) as model:
        env = {"URL": model.url.replace("127.0.0.1", "localhost")}
        python(RECORD, "asyncio", "uvloop", cwd=project.root, env=os.environ | env)
        case = {"trace": "*.jsonl", "expect": [{"says": "Done"}]}
        suite = {"kind": "eval", "agent": "agent:answer", "repeat": 1, "concurrency": 1}
        project.write("suites/s.yaml", suite | {"env": env, "cases": [case]})
        ran = project.run("run")
        assert (ran.status, len(model.requests)) == (0, 4), ran.text


IN_A_MODEL_TOOL = """
    import os, subprocess, agent, dejarun

    @dejarun.tool(effect="model")
    def ask(how):
        if "RECORDING" not in os.environ:
            port = int(os.environ["PORT"])
            if how == "c":
                agent.connect_from_c(port)
            else:
                subprocess.run(["bash", "-c", f"echo refund > /dev/tcp/127.0.0.1/{port}"])
        return "Done"

    @dejarun.agent
    def answer(how):
        return ask(how)
"""


def test_a_live_model_tool_gives_neither_c_nor_a_child_the_network(project):
    project.write("asking.py", IN_A_MODEL_TOOL)
    record = RECORD.replace("agent", "asking")
    python(record, "c", "child", cwd=project.root, env=os.environ | {"RECORDING": "1"})
    with socket.create_server(("127.0.0.1", 0)) as server:
        suite = {"kind": "eval", "agent": "asking:answer", "repeat": 1, "concurrency": 1}
        suite |= {"allow_commands": "bash", "env": {"PORT": str(port := server.getsockname()[1])}}
        case = {"trace": "*.jsonl", "expect": [{"says": "Done"}]}
        project.write("suites/s.yaml", suite | {"cases": [case]})
        found = project.run("run", "--json").json()["jobs"][0]["cases"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    said = f"the sandbox denied a connection to 127.0.0.1:{port}"
    assert [case["findings"][0]["message"] for case in found] == [said] * 2
