"""PostgreSQL and Redis, each of its own on a free loopback port. A missing program is a failure.

`python -m tests.support.servers COMMAND...` runs a command with DEJARUN_TEST_POSTGRES set.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.daemon import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    debians = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)
    found = next(iter(debians), None) or shutil.which(name)
    assert found, f"{name} is not installed. On Debian, `make test-cluster` installs it."
    return str(found)


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="dejarun-server-"))
        self.port, self.process, self.options = free_port(), None, {}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=output, stderr=output, **self.options
            )
        until(lambda: self.process.poll() is not None or self.answers(), explain=log.read_text)
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)


class Postgres(Server):
    stop_signal = signal.SIGINT  # cuts every connection

    def __init__(self, durable=False):
        super().__init__()
        self.url = f"postgresql://dejarun@127.0.0.1:{self.port}/postgres"
        self._durable = durable
        if os.geteuid() == 0:  # which PostgreSQL refuses
            self.options = {"user": "postgres", "group": "postgres", "extra_groups": []}
            shutil.chown(self.folder, "postgres", "postgres")

    def command(self):
        if not (self.folder / "data").exists():
            options = ["-U", "dejarun", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
            initdb = [program("initdb"), *options, "data"]
            subprocess.run(
                initdb, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self.options
            )
        place = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [program("postgres"), *place, "-c", f"fsync={self._durable}"]

    def answers(self):
        import psycopg

        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(Server):
    """Stopping it is a crash. With `durable`, all that it was ever sent is in `written()`."""

    password = "redis-pass-0123"

    def __init__(self, *options, durable=False):
        super().__init__()
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self._options = [*map(str, options), "--appendonly", "yes" if durable else "no"]

    def command(self):
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password]
        disk = ["--save", "", "--appendfsync", "always"]
        return [program("redis-server"), *place, *disk, *self._options]

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)

    def answers(self):
        import redis

        try:
            with self.client() as client:
                return client.ping()
        except redis.RedisError:
            return False

    def written(self):
        return b"".join(file.read_bytes() for file in self.folder.rglob("*.aof"))


if __name__ == "__main__":
    with Postgres() as server:
        status = subprocess.call(
            sys.argv[1:], env=os.environ | {"DEJARUN_TEST_POSTGRES": server.url}
        )
    sys.exit(status)
