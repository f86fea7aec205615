"""`dejarun serve` as a process, and a world for it to watch."""

import json
import signal
import subprocess
import threading
import time
from pathlib import Path

import httpx

from dejarun.jobs import open_history
from tests.support.cli import Project
from tests.support.http import Response

SETTINGS = {"web": {"listen": "127.0.0.1:0"}}


def until(condition, seconds=90, explain=str):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain.\n{explain()}"
        time.sleep(0.03)
    return value


class Daemon:
    def __init__(self, project, env=None, command=("serve",)):
        self.process = project.start(*command, env=env, stdout=subprocess.DEVNULL)
        self.project, self.lines = project, []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                if line.endswith("\n"):
                    self.lines.append(line)

    @property
    def log(self):
        return "".join(self.lines)

    def events(self, event, **fields):
        wanted = {"event": event, **fields}.items()
        entries = (json.loads(line) for line in self.lines[:] if f'"{event}"' in line)
        return [entry for entry in entries if wanted <= entry.items()]

    def until(self, condition, seconds=90):
        def checked():
            assert self.process.poll() is None, f"The daemon has exited.\n{self.log}"
            return condition()

        return until(checked, seconds, lambda: self.log[-6000:])

    def sees(self, event, times=1, **fields):
        self.until(lambda: len(self.events(event, **fields)) >= times)
        return self.events(event, **fields)[times - 1]

    def get(self, path, **options):
        """With the token that the daemon made for itself, if it made one."""
        url = self.sees("started")["url"] + path
        if (file := self.project.root / ".dejarun/web-token").exists():
            options.setdefault("auth", ("", file.read_text().strip()))
        # The address is plain HTTP, and loading certificates is slow.
        return httpx.get(url, timeout=60, trust_env=False, verify=False, **options)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def kill(self):
        return self.stop(signal.SIGKILL)

    def wait(self):
        status = self.process.wait(120)
        self._reader.join()
        return status

    def usage(self):
        """Resident megabytes, threads and open files. Linux only."""
        folder = Path("/proc", str(self.process.pid))
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        files = len(list((folder / "fd").iterdir()))
        return int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), files


class Carrier:
    """A handler whose answer loses a field on each path in `broken`."""

    def __init__(self):
        self.broken = set()

    def __call__(self, request):
        if request.path == "/robots.txt":
            return Response(status=404)
        return {"id": 1} if request.path in self.broken else {"id": 1, "eta": "soon"}


def watching(root, url, names, schedule="every 1s", **settings):
    """A deployment with a canary on `url/name` for each name, and their baselines."""
    project = Project(root, {"config.yaml": {**SETTINGS, **settings}})
    for name in names:
        case = {"name": "parcel", "url": f"{url}/{name}", "timeout": "2m"}
        project.write(f"canaries/{name}.yaml", {"schedule": schedule, "cases": [case]})
    recorded = project.run("canary", "record")
    assert recorded.status == 0, recorded.text
    return project


def stored_runs(project, job):
    """Oldest first."""
    with open_history(project.load()) as store:
        return store.history(job, light=True)[::-1]
