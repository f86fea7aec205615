"""Another commit of the user's code, in a temporary folder, and workers that run it."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dejarun.boundary.guard.policy import Sandbox
from dejarun.errors import ConfigError
from dejarun.workers.interface import WorkerFailure, Workers
from dejarun.workers.local.import_check import imported_files
from dejarun.workers.local.pool import LocalWorkers

_IMPORT_SECONDS = 120
# Set inside a git hook. They would point the copy's commands at the user's checkout.
_OF_ANOTHER_CHECKOUT = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def git(folder: Path, *arguments: str) -> str:
    """What the command printed. Raises ConfigError with git's own words."""
    env = {key: value for key, value in os.environ.items() if key not in _OF_ANOTHER_CHECKOUT}
    try:
        done = subprocess.run(
            ["git", "-c", f"core.hooksPath={os.devnull}", *arguments],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise ConfigError("git was not found. Install it, or put it on PATH.") from None
    if done.returncode:
        raise ConfigError(f"git {arguments[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.removesuffix("\n")


class Repository:
    """The git repository that holds a deployment. It is only ever read."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        try:
            self.top = Path(git(self.root, "rev-parse", "--show-toplevel")).resolve()
        except ConfigError as error:
            remedy = "Keep config.yaml in the repository of the agent's code."
            raise ConfigError(f"{error}\n{remedy}") from None

    def commit(self, ref: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except ConfigError:
            remedy = "Give a branch, tag or hash. In a shallow clone, fetch it first."
            raise ConfigError(f'"{ref}" is no commit of {self.top}. {remedy}') from None

    @contextmanager
    def worktree(self, commit: str) -> Iterator["Worktree"]:
        """A clone that shares the objects, so even a killed run leaves nothing in `.git`."""
        with TemporaryDirectory(prefix="dejarun-worktree-", ignore_cleanup_errors=True) as folder:
            tree = Worktree(self, Path(folder).resolve())
            git(self.top, "clone", "--quiet", "--shared", "--no-checkout", ".", str(tree.top))
            # A shallow or partial clone is copied by its branches, which may leave commits out.
            objects = self.top / git(self.top, "rev-parse", "--git-path", "objects")
            (tree.top / ".git/objects/info/alternates").write_text(f"{objects}\n")
            tree.check_out(commit)
            yield tree


class Worktree:
    """One commit's files. Workers that it opens import from them, and start among them."""

    def __init__(self, repository: Repository, top: Path) -> None:
        self.repository, self.top = repository, top

    def check_out(self, commit: str) -> None:
        git(self.top, "checkout", "--quiet", "--force", "--detach", commit)
        git(self.top, "clean", "-xdffq")  # bytecode of the commit before

    def __call__(
        self,
        *,
        concurrency: int,
        env: Mapping[str, str] | None = None,
        sandbox: Sandbox | None = None,
    ) -> Workers:
        env = dict(env or {})
        given = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        listed = [self._twin(Path(each)) or each for each in given if each]
        editable = filter(None, (self._twin(Path(each)) for each in sys.path if each))
        env["PYTHONPATH"] = os.pathsep.join(map(str, dict.fromkeys([*listed, *editable])))
        root = self._twin(self.repository.root) or self.top
        opened = LocalWorkers(root, cwd=self._twin(Path.cwd()))
        return opened(concurrency=concurrency, env=env, sandbox=sandbox)

    def foreign_code(self, workers: Workers, agent: str) -> str | None:
        """Why the agent that these workers import is not this commit's, if it is not."""
        files = workers.call(imported_files, agent, _IMPORT_SECONDS)
        if isinstance(files, WorkerFailure) or not files[0]:
            return None
        paths, top = [Path(file).resolve() for file in files], self.repository.top
        tracked = {top / name for name in git(top, "ls-files", "-z").split("\0")}
        outside = [] if paths[0].is_relative_to(self.top) else paths[:1]
        if not (foreign := outside or [path for path in paths if path in tracked]):
            return None
        return (
            f"{foreign[0]} was imported, which is not that commit's code. Commit the agent, "
            "and name its folder in the suite, as in env: {PYTHONPATH: src}"
        )

    def _twin(self, path: Path) -> Path | None:
        """The same folder in this tree, if the commit has it."""
        if not (path := path.resolve()).is_relative_to(self.repository.top):
            return None
        twin = self.top / path.relative_to(self.repository.top)
        return twin if twin.is_dir() else None
