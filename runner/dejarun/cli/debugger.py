"""`dejarun replay --pdb`."""

import pdb
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from dejarun.boundary.core.call import Decision, OpenCall
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.cli.render import console
from dejarun.common.codes import Code
from dejarun.errors import Divergence

_OURS = str(Path(__file__).parents[1] / "_")[:-1]
_LIBRARIES = ("<", _OURS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")))


class Debugged(ReplayMode):
    """A replay that opens the debugger at the diverging call, which an agent may swallow."""

    _stopped = False

    def decide(self, call: OpenCall) -> Decision:
        with self._stopping():
            return super().decide(call)

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        with self._stopping():
            super().on_blocked(code, what, remedy)

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except Divergence as divergence:
            if not self._stopped:
                self._stopped = True
                console.note(str(divergence))
                debugger = pdb.Pdb(nosigint=True)
                debugger.reset()
                debugger.interaction(_users_frame(), None)
            raise


def _users_frame() -> FrameType:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    own = (frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES))
    return next(own, frames[0])


def show_traceback(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in shown.stack if not frame.filename.startswith(_OURS)]
    shown.stack = traceback.StackSummary.from_list(frames or shown.stack)
    # Indented, or the text of a recorded exception could pass for a verdict.
    console.note("".join(shown.format()).rstrip().replace("\n", "\n  "))


def after(error: BaseException | None) -> None:
    if error:
        pdb.post_mortem(error.__traceback__)
    else:
        console.note("No call diverged and nothing was raised. To stop anyway, use breakpoint().")
