"""Another commit of the user's code, in a temporary folder, and workers that run it."""

import ast
import inspect
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import metadata
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import dedent
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec
from msgspec.structs import replace

from dejarun.boundary import harness
from dejarun.boundary.guard.policy import Sandbox
from dejarun.errors import ConfigError
from dejarun.workers.child import VARIABLE, Copy, file_of, not_the_commits
from dejarun.workers.interface import WorkerFailure, Workers
from dejarun.workers.local import LocalWorkers

_IMPORT_SECONDS = 120
_CODE = (".py", ".pyc", ".so", "__pycache__")
_MANIFEST = ".git/dejarun.json"
# Git sets these inside a hook. They would point the copy's git commands at the user's checkout.
_CHECKOUT_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def git(folder: Path, *arguments: str) -> str:
    """Run git and return what it printed. Raises ConfigError with git's own words."""
    env = {key: value for key, value in os.environ.items() if key not in _CHECKOUT_VARIABLES}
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


def code_of(reference: str) -> str:
    """A function's code without its comments and layout, or "" if it has no source.

    This runs in a worker.
    """
    harness.prepare_worker()
    with suppress(TypeError, OSError, SyntaxError):
        return ast.dump(ast.parse(dedent(inspect.getsource(harness.load(reference)))))
    return ""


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
        """Check a commit out into a temporary clone.

        The clone shares the repository's objects, and even a killed run leaves nothing in `.git`.
        """
        with TemporaryDirectory(prefix="dejarun-worktree-", ignore_cleanup_errors=True) as folder:
            tree = Worktree(self, Path(folder).resolve())
            _clone(self.top, tree.top)
            (tree.top / _MANIFEST).write_bytes(
                msgspec.json.encode(Copy(str(tree.top), str(self.top), self._todays_modules()))
            )
            tree.check_out(commit)
            yield tree

    def _todays_modules(self) -> set[str]:
        names = git(self.top, "ls-files", "--recurse-submodules", "-z").split("\0")
        files = [self.top / name for name in names]
        for package in metadata.distributions():
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            source = Path(url2pathname(urlsplit(origin.get("url", "")).path))
            is_a_copy = not origin.get("dir_info", {}).get("editable")
            if "dir_info" in origin and is_a_copy and source.resolve().is_relative_to(self.top):
                files += (Path(str(each.locate())).resolve() for each in package.files or ())
        return {str(file) for file in files if file.suffix == ".py"}


def _clone(source: Path, copy: Path) -> None:
    git(source, "clone", "--quiet", "--shared", "--no-checkout", ".", str(copy))
    # A shallow or partial clone is copied by its branches, which may leave commits out.
    objects = source / git(source, "rev-parse", "--git-path", "objects")
    (copy / ".git/objects/info/alternates").write_text(f"{objects}\n")


def _submodules(repository: Path, commit: str) -> dict[str, str]:
    """The commit of each submodule, by its path."""
    entries = (
        each.partition("\t") for each in git(repository, "ls-tree", "-rz", commit).split("\0")
    )
    return {path: about.split()[2] for about, _, path in entries if about.startswith("160000")}


def _check_out(source: Path, copy: Path, commit: str) -> None:
    """Check out a commit and its submodules.

    Submodules come from the user's own clones of them, so nothing is fetched.
    """
    git(copy, "checkout", "--quiet", "--force", "--detach", commit)
    git(copy, "clean", "-xdffq")  # remove the previous commit's bytecode and submodules
    for path, pinned in _submodules(copy, commit).items():
        # Git keeps the clone of a submodule that has since been moved or removed.
        kept = source / git(source, "rev-parse", "--git-path", "modules")
        clones = [source / path] * (source / path / ".git").exists()
        clones += (head.parent for head in kept.rglob("HEAD") if (head.parent / "objects").is_dir())
        if holder := next((each for each in clones if _holds(each, pinned)), None):
            shutil.rmtree(copy / path, ignore_errors=True)
            _clone(holder, copy / path)
            _check_out(holder, copy / path, pinned)
        elif (source / path / ".git").exists() or _submodules(source, "HEAD").get(path) != pinned:
            raise ConfigError(
                f'Commit {commit[:12]} has its submodule "{path}" at {pinned[:12]}, which is not '
                "here. Fetch it: git submodule update --init --recursive, then git fetch in it."
            )
        else:  # the user's checkout lacks this submodule too
            shutil.rmtree(copy / path, ignore_errors=True)


def _holds_code(path: Path) -> bool:
    inside = (name for _, _, names in os.walk(path) for name in names)
    return any(name.endswith(_CODE) for name in chain([path.name], inside))


def _holds(repository: Path, commit: str) -> bool:
    with suppress(ConfigError):
        return git(repository, "cat-file", "-t", commit) == "commit"
    return False


class Worktree:
    """A temporary checkout of one commit. Calling it opens workers that run its code."""

    def __init__(self, repository: Repository, top: Path) -> None:
        self.repository, self.top = repository, top

    def check_out(self, commit: str) -> None:
        git(self.top, "clean", "-xdffq")  # remove our links first, so none is written through
        _check_out(self.repository.top, self.top, commit)
        for name in self._local_data:
            with suppress(FileExistsError, FileNotFoundError, NotADirectoryError):
                (self.top / name).symlink_to(self.repository.top / name)

    @cached_property
    def _local_data(self) -> list[str]:
        """The untracked files that are not code, such as `.env` or a database that is only read."""
        top = self.repository.top
        names = git(top, "ls-files", "--others", "--directory", "-z").split("\0")
        return [name for name in names if name and not _holds_code(top / name)]

    def __call__(
        self,
        *,
        concurrency: int,
        env: Mapping[str, str] | None = None,
        sandbox: Sandbox | None = None,
    ) -> Workers:
        env = dict(env or {})
        given = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        listed = [self._matching_folder(Path(each)) or each for each in given if each]
        editable = filter(None, (self._matching_folder(Path(each)) for each in sys.path if each))
        env["PYTHONPATH"] = os.pathsep.join(map(str, dict.fromkeys([*listed, *editable])))
        env[VARIABLE] = str(self.top / _MANIFEST)
        if sandbox:  # the agent's relative paths now lead into this tree
            twins = filter(None, (self._place_of(Path(each)) for each in sandbox.paths))
            sandbox = replace(sandbox, paths=(*sandbox.paths, *map(str, twins)))
        root = self._matching_folder(self.repository.root) or self.top
        opened = LocalWorkers(root, cwd=self._matching_folder(Path.cwd()))
        return opened(concurrency=concurrency, env=env, sandbox=sandbox)

    def foreign_code(self, workers: Workers, agent: str) -> str | None:
        """A message if these workers import the agent from outside this commit, else None."""
        file = workers.call(file_of, agent, _IMPORT_SECONDS)
        if isinstance(file, WorkerFailure):
            return file.message if file.kind == "unavailable" else None
        is_foreign = file and not Path(file).resolve().is_relative_to(self.top)
        return not_the_commits(file) if is_foreign else None

    def _place_of(self, path: Path) -> Path | None:
        """Where a path of the checkout would be in this tree."""
        path, top = path.resolve(), self.repository.top
        return self.top / path.relative_to(top) if path.is_relative_to(top) else None

    def _matching_folder(self, path: Path) -> Path | None:
        """The folder of this tree that matches one in the user's checkout, if it exists."""
        twin = self._place_of(path)
        return twin if twin and twin.is_dir() else None
