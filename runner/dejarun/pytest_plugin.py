"""@pytest.mark.dejarun: a test replays its trace, and records it only when asked.

This loads in every pytest run of whoever installs dejarun, and does nothing to other tests.
"""

import hashlib
import inspect
import os
import re
import shlex
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn

import pytest

import dejarun
from dejarun.boundary import guard
from dejarun.boundary.activate import activate, stand_by, stand_down
from dejarun.boundary.api.blocks import CurrentRun, Replay
from dejarun.boundary.core.call import LIVE, Decision, OpenCall, Scope
from dejarun.boundary.core.run import Mode
from dejarun.boundary.guard.policy import sandbox_of
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.record import RecordMode
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.common.text import plural, printable
from dejarun.trace.reader import read_trace

_RECORD, _LIVE_WRITES = "--dejarun-record", "--dejarun-live-writes"
_LONGEST_NAME = 80
_Guarded = Callable[[Any], AbstractContextManager[None]]
_RUN = pytest.StashKey[Any]()
_HOLDS_WRITES = pytest.StashKey[bool]()  # whether the current test's fixtures get stubs for writes
_NOT_A_CHANGE = ("write_blocked", "process_blocked", "sandbox_denied", "nothing_replayed")
_USAGE = (
    'dejarun(trace=None, mode="strict", max_misses=None, dry_run=False, allow_commands=(), '
    "sandbox_paths=())"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dejarun")
    for flag, meaning in {
        _RECORD: "record the marked tests with a live model and live reads",
        f"{_RECORD}-missing": "record only those that have no trace",
        _LIVE_WRITES: "while recording, run writes for real in place of their stubs",
    }.items():
        group.addoption(flag, action="store_true", help=meaning)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: answer the test's calls from its trace.")


class _RunOfTest:
    """A proxy for a marked test's run, which does not exist yet when fixtures are made."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    def __getattr__(self, name: str) -> Any:
        if _RUN not in self._item.stash:
            raise AttributeError("dejarun_run works in the body of a test marked dejarun")
        return getattr(self._item.stash[_RUN], name)


@pytest.fixture
def dejarun_run(request: pytest.FixtureRequest) -> Any:
    """The marked test's run: its `id`, and in a replay its `args`, `kwargs` and `misses`."""
    return _RunOfTest(request.node)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Install the guard before any fixture runs, so that it knows the databases they open."""
    if any(item.get_closest_marker("dejarun") for item in session.items):
        guard.install()


class _FixtureMode(Mode):
    """The mode of a marked test's fixtures, where a write gets its stub as in a dry run.

    All else is live, so that a fixture can still set up its own files and servers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._scope = Scope(self.run)

    def decide(self, call: OpenCall) -> Decision:
        is_own_request = call.kind == "http" and not (call.parent or self.run.agent)
        if call.effect != "write" or is_own_request:
            return LIVE
        if call.stub is None:
            raise dejarun.DejarunError(
                f"{call.name} is a write, so a fixture of a test marked dejarun cannot run it. "
                "Give it stub=, or set the data up without the tool."
            )
        return Decision("stub", stub=call.stub)

    def hold(self) -> None:
        stand_by(self._scope)

    def release(self) -> None:
        stand_down(self._scope)
        self.run.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    is_live = _is_recording(item.config) and item.config.getoption(_LIVE_WRITES)
    item.config.stash[_HOLDS_WRITES] = bool(item.get_closest_marker("dejarun")) and not is_live


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
    if not request.config.stash.get(_HOLDS_WRITES, False):
        return (yield)
    setup, teardown = _FixtureMode(), _FixtureMode()
    request.addfinalizer(teardown.release)  # finalizers run last to first
    setup.hold()
    try:
        return (yield)
    finally:
        setup.release()
        request.addfinalizer(teardown.hold)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("dejarun")
    if marker is None or not isinstance(item, pytest.Function):
        return (yield)
    try:
        inspect.signature(_run_of).bind(item, *marker.args, **marker.kwargs)
    except TypeError as error:
        _fail(f"@pytest.mark.dejarun: {error}. It takes: {_USAGE}")
    # The function itself is wrapped: an async test runs in a task that may be older than this.
    test = item.obj
    around = _FixtureMode()  # for unittest's setUp and tearDown
    item.obj = _inside(partial(_run_of, item, *marker.args, **marker.kwargs), test)
    if hasattr(item.instance, "_testMethodName"):  # unittest looks an async test up by its name
        setattr(item.instance, item.name, item.obj)
    if item.config.stash[_HOLDS_WRITES]:
        around.hold()
    try:
        return (yield)
    finally:
        around.release()
        item.obj = test


def _inside(run: Callable[[], AbstractContextManager[None]], test: Any) -> Any:
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with run():
            return await test(*args, **kwargs)

    def called(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with run():
            return test(*args, **kwargs)

    return wraps(test)(awaited if inspect.iscoroutinefunction(test) else called)


def _run_of(
    item: pytest.Function,
    trace: str | os.PathLike[str] | None = None,
    *,
    mode: str = "strict",
    max_misses: int | None = None,
    dry_run: bool = False,
    allow_commands: Iterable[str] = (),
    sandbox_paths: Iterable[str | os.PathLike[str]] = (),
) -> AbstractContextManager[None]:
    def guarded(run: Any) -> AbstractContextManager[None]:
        temporary = item.config.getoption("basetemp", None)
        listed = sandbox_of(allow_commands, sandbox_paths, item.path.parent)
        return activate(run, listed.commands, [*listed.paths, *filter(None, [temporary])])

    loose = mode == "loose" and isinstance(max_misses, int) and max_misses >= 0
    if not loose and (mode, max_misses) != ("strict", None):
        _fail('@pytest.mark.dejarun: give mode="loose" with max_misses=N, or neither.')
    path = item.path.parent / (trace or _default_path(item))
    option, exists = item.config.getoption, path.exists()
    # A trace that a test names may be from production, and could not be made again.
    if option(_RECORD) if exists and not trace else not exists and _is_recording(item.config):
        return _recording(item, path, guarded, dry_run=not option(_LIVE_WRITES))
    if not exists:
        _fail(f"{_shown(path)} does not exist. To record it: {_command(item)}")
    again = "" if trace else f"\nIf this is the change you meant: {_command(item)}"
    return _replaying(item, path, max_misses, dry_run, guarded, again)


def _is_recording(config: pytest.Config) -> bool:
    return bool(config.getoption(_RECORD) or config.getoption(f"{_RECORD}-missing"))


def _default_path(item: pytest.Function) -> Path:
    """Where a test's trace is kept by default.

    Names that a file system would refuse, or take for one another, end in a hash.
    """
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, item.name])
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-")[:_LONGEST_NAME]
    if safe != name or item.name != item.name.lower():
        safe += f"-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:10]}"
    return Path("recordings", item.path.stem, f"{safe}.jsonl")


@contextmanager
def _recording(
    item: pytest.Item, path: Path, guarded: _Guarded, *, dry_run: bool
) -> Iterator[None]:
    """Record a test. The old trace stays unless the test passes and the new one is whole."""
    __tracebackhide__ = True
    draft = path.with_name(f".{os.urandom(8).hex()}.recording")
    run = RecordMode(draft, dry_run=dry_run)
    item.stash[_RUN] = CurrentRun(run.run)
    try:
        with guarded(run):
            yield
        if not draft.exists():
            _fail(f"{_shown(path)} could not be written. Check its folder.")
        trace = read_trace(draft)
        if trace.problem:
            _fail(f"The recording is incomplete, and was not kept: {trace.problem}")
        if blocked := [call for call in trace.calls if call.source == "blocked"]:
            _fail(
                f"{blocked[0].name} is a write with no stub, so the recording was not kept. "
                "Give it stub=, or run it for real with --dejarun-live-writes."
            )
        os.replace(draft, path)
        item.user_properties.append(("dejarun_recorded", _shown(path)))
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _replaying(
    item: pytest.Item,
    path: Path,
    max_misses: int | None,
    dry_run: bool,
    guarded: _Guarded,
    again: str,
) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        run = ReplayMode(
            read_trace(path),
            max_misses=max_misses,
            dry_run=dry_run,
            label=item.name,
            to_dry_run="use @pytest.mark.dejarun(dry_run=True)",
            to_renew="Record it again.",
        )
    except dejarun.DejarunError as error:
        _fail(f"{error}{again}")
    item.stash[_RUN] = Replay(run)
    try:
        with placeholder_keys(strict=max_misses is None), guarded(run):
            yield
    except BaseException as error:
        # A test that fails by itself stops early, so do not report the calls that it never made.
        by_itself = not (run.findings or run.stale)
        debugged = isinstance(error, Exception) and item.config.getoption("usepdb", False)
        if by_itself or debugged or isinstance(error, KeyboardInterrupt):
            raise
    verdict = run.verdict()
    if max_misses is not None:
        item.user_properties.append(("dejarun_misses", f"{run.misses} of {max_misses}"))
    if verdict:
        blocked = run.findings and run.findings[0].code in _NOT_A_CHANGE
        _fail(f"{verdict}{'' if blocked else again}")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    recorded, lines = 0, []
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, ()):
            properties = dict(getattr(report, "user_properties", ()))
            recorded += "dejarun_recorded" in properties
            if misses := properties.get("dejarun_misses"):
                lines.append(f"{report.nodeid}: loose, {misses} misses")
    if recorded or lines:
        terminalreporter.section("dejarun")
        for line in sorted(lines) + [f"Recorded {plural(recorded, 'trace')}."] * bool(recorded):
            terminalreporter.line(line)


def _command(item: pytest.Item) -> str:
    test = f"{_shown(item.path)}::{item.nodeid.partition('::')[2]}"
    return shlex.join(["pytest", test, _RECORD])


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _fail(message: str) -> NoReturn:
    __tracebackhide__ = True
    raise pytest.fail.Exception(printable(message), pytrace=False) from None
