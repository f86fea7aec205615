"""Loading a suite's `fakes`."""

from collections.abc import Callable
from typing import Any

from dejarun.boundary.harness import invoke
from dejarun.boundary.modes.fallbacks import Fallbacks
from dejarun.trace.events import Input


def fakes_factory(fallbacks: Fallbacks) -> Callable[[dict[str, Any], Input | None], Any] | None:
    """Makes the fakes from the recorded input, as a `setup` is called. Raises ConfigError."""
    if fallbacks.fakes is None:
        return None
    factory = invoke.load(fallbacks.fakes)
    return lambda arguments, given: invoke.call_with_input(factory, arguments, given)
