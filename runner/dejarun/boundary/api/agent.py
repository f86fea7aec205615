"""@agent: the entry point, whose call is a run."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from typing import Any, ParamSpec, TypeVar, overload

import msgspec

from dejarun.boundary import hooks
from dejarun.boundary.api.wrapping import wrap
from dejarun.boundary.core import declarations
from dejarun.boundary.core.messages import Activity, Ending, Request, why_not_encoded
from dejarun.boundary.core.scope import Scope, current_scope
from dejarun.boundary.core.settings import as_tuple, recording_is_on
from dejarun.boundary.core.signature import UNNAMED, Signature, digest, parse_paths
from dejarun.boundary.modes.record import FolderRecording
from dejarun.errors import ConfigError
from dejarun.redaction import streams
from dejarun.trace.codec import values
from dejarun.trace.events import Input

P = ParamSpec("P")
R = TypeVar("R")


@overload
def agent(function: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def agent(
    *,
    name: str | None = None,
    prompt: object = None,
    model: str | None = None,
    model_version: str | None = None,
    ignore: str | Iterable[str] = (),
    ignore_request: str | Iterable[str] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def agent(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    prompt: object = None,
    model: str | None = None,
    model_version: str | None = None,
    ignore: str | Iterable[str] = (),
    ignore_request: str | Iterable[str] = (),
) -> Any:
    """Mark an agent's entry point. Outside any run, each call of it writes one trace."""

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise ConfigError('@dejarun.agent takes keywords only, as in name="support".')
        defined = Agent(
            function, name, prompt, model, model_version, as_tuple(ignore), as_tuple(ignore_request)
        )
        declarations.agents[defined.name] = defined
        hooks.install()  # now, so that an MCP connection opened at start-up is seen
        wrapper = wrap(function, defined.begin)
        wrapper.__dejarun_agent__ = defined
        return wrapper

    return decorate if function is None else decorate(function)


class Agent:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        prompt: object,
        model: str | None,
        model_version: str | None,
        ignore: tuple[str, ...],
        ignore_request: tuple[str, ...],
    ) -> None:
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.model = None if model is None else str(model)
        self.model_version = None if model_version is None else str(model_version)
        where = f"@dejarun.agent on {self.name}"
        self.signature = Signature(function, parse_paths(ignore, f"{where}: ignore"), where)
        self.ignore_request = parse_paths(ignore_request, f"{where}: ignore_request")
        self.ignored = [
            *(f"{self.name}: {text}" for text in ignore),
            *(f"model requests: {text}" for text in ignore_request),
        ]
        try:
            self._prompt = values.encode(prompt)
        except values.Unencodable as error:
            raise ConfigError(f"{where}: prompt: {error}. Give its text.") from None

    @cached_property
    def prompt_hash(self) -> str | None:
        return None if self._prompt is None else digest(self._prompt)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activity | None:
        scope = current_scope()
        if scope is None and not recording_is_on():
            return None
        if scope and scope.in_agent:
            self._share_ignored_paths(scope)
            return None
        bound = self.signature.bind(args, kwargs)
        if bound is None:
            return None
        given, problem = self._input(bound, len(args), kwargs)
        call = _AgentCall(scope or Scope(FolderRecording()), given, owns_run=scope is None)
        self._share_ignored_paths(call.scope)
        call.is_first = call.run.begin_agent(self, given, problem)
        if not call.is_first:
            call.problem = problem
        return call

    def _share_ignored_paths(self, scope: Scope) -> None:
        if self.ignore_request:
            paths = (*scope.run.ignore_request, *self.ignore_request)
            scope.run.ignore_request = tuple(dict.fromkeys(paths))

    def _input(
        self, bound: dict[str, Any], positions: int, kwargs: dict[str, Any]
    ) -> tuple[Input, str | None]:
        signature = self.signature
        kept = {name: value for name, value in bound.items() if name not in signature.left_out}
        given = Input(self.name, {}, keywords=signature.double_star)
        by_position = [n for n in list(signature.parameters)[:positions] if n in bound]
        by_position = [name for name in by_position if name not in ("self", "cls", *kwargs)]
        # What followed an ignored argument has lost its position, and is given by name.
        given.positional = [
            f"*{name}" if name == signature.star else name
            for name in takewhile(kept.__contains__, by_position)
            if name != signature.double_star
        ]
        if UNNAMED in kept:
            given.positional.append(f"*{UNNAMED}")
        try:
            given.arguments = values.encode(kept, given.classes, signature.inner_ignore)
        except Exception as error:  # recording never breaks the agent
            return given, why_not_encoded(error)
        return given, None


class _AgentCall(Activity):
    __slots__ = ("_given", "_outer", "_owns_run", "is_first")

    def __init__(self, outer: Scope, given: Input, *, owns_run: bool) -> None:
        super().__init__(outer.run)
        self._outer, self._given, self._owns_run = outer, given, owns_run
        self.is_first = True

    @property
    def scope(self) -> Scope:
        return Scope(self.run, in_agent=True)

    def _report(self, ending: Ending) -> None:
        if not self.is_first:
            self._report_as_call(ending)
            return
        if not self.run.closed:
            self.run.outcome = ending
        if self._owns_run:
            self.run.close()

    def _report_as_call(self, ending: Ending) -> None:
        """A block's later agent calls are calls, so that a replay checks their outcomes too."""
        result = streams.joined(ending.chunks) if ending.chunks else None
        facts = {
            "input": self._given.arguments,
            "result": msgspec.json.decode(ending.result) if ending.result else result,
            "raised": ending.error and ending.error.summary,
        }
        if ending.returned:
            facts["returned"] = msgspec.json.decode(ending.returned)
        args = msgspec.json.encode(facts)
        request = Request("agent", self._given.agent, "read", args, problem=ending.problem)
        self.run.begin_call(request, self._outer).returned(None)
