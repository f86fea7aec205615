"""A side of a comparison: what differs from the suite as it stands."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dejarun.boundary.modes.live_model import ModelSwap
from dejarun.config.specs.evals import Prices
from dejarun.config.yaml.document import decode, read_bytes
from dejarun.errors import ConfigError
from dejarun.evals.cases import PreparedCase
from dejarun.providers import split_request
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Call

_KEY = r"(?:model|prompt|git|prices|env\.[^\s=,]*)\s*="
_FORMS = "model=NAME, prompt=FILE, env.KEY=VALUE, git=REF or prices=INPUT/OUTPUT"


@dataclass
class Side:
    """What one side of a comparison changes in the suite.

    With nothing set, it is the suite as it stands.
    """

    model: str | None = None
    git: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    prices: Prices | None = None
    prompt_file: str | None = None
    prompt: str | None = None  # that file's text, which a direct eval sends as all system text

    def label(self, redactor: Redactor) -> str:
        parts = [f"model={self.model}"] * bool(self.model) + [f"git={self.git}"] * bool(self.git)
        parts += [f"prompt={self.prompt_file}"] * bool(self.prompt_file)
        parts += [f"env.{key}={value}" for key, value in redactor.value(self.env).items()]
        return redactor.text(" ".join(parts)) or "the suite as it stands"


def model_swap(given: str, cases: Iterable[PreparedCase]) -> ModelSwap:
    """What `model=NEW` or `model=OLD:NEW` replaces. A model's own name may hold a colon."""
    declared, with_tools, size = Counter[str](), Counter[str](), Counter[str]()
    for case in cases:
        for call in live_requests(case):
            parts = split_request(call.args["url"], call.args.get("body"))
            if name := parts.model:
                declared[name] += bool(case.trace and case.trace.header.model == name)
                with_tools[name] += bool(parts.tools)
                size[name] += len(repr(call.args))
    named = [old for old in size if given.startswith(f"{old}:") and given not in size]
    if old := max(named, key=len, default=None):
        if not (new := given.removeprefix(f"{old}:").strip()):
            raise ConfigError(f'"model={given}" names no new model. Write model={old}:NEW.')
        return ModelSwap(new, old, tuple(sorted(size.keys() - {old})))
    # The main model is the one that the agent declares, else the one that chooses its tools.
    ranked = sorted(size, key=lambda name: (declared[name], with_tools[name], size[name]))
    return ModelSwap(given, kept=tuple(sorted(ranked[:-1])))


def live_requests(case: PreparedCase) -> Iterator[Call]:
    """The recorded model requests of the turns that are live in a trial."""
    assert case.trace is not None and case.plan is not None
    first, turns = case.plan.from_turn, case.plan.turns
    for call in case.trace.calls:
        is_live = call.turn >= first and (turns is None or call.turn < first + turns)
        if is_live and call.effect == "model" and call.kind == "http":
            yield call


def parse_side(option: str, given: Sequence[str]) -> Side:
    """Parse the options for one side.

    Parts come in options of their own, or in one, after a comma or a space.
    """
    found: dict[str, str] = {}
    for part in (part for text in given for part in re.split(rf"[,\s]+(?={_KEY})", text.strip())):
        key, _, value = (each.strip() for each in part.partition("="))
        if not re.match(_KEY, part):
            # The value is left out, as it may be a key.
            raise ConfigError(f'{option}: "{key}" is no part of a side. Write {_FORMS}.')
        if key in found:
            raise ConfigError(f'{option}: "{key}" is given twice. Give each side one.')
        if key == "env." or not (value or key.startswith("env.")):
            raise ConfigError(f'{option}: "{key}=" is not complete. Write {_FORMS}.')
        if not key.startswith("env.") and (stray := re.search(r"[,\s]+([\w.]+)=", value)):
            raise ConfigError(f'{option}: "{stray[1]}" is no part of a side. Write {_FORMS}.')
        found[key] = value
    model, git, prices, file = (found.pop(k, None) for k in ("model", "git", "prices", "prompt"))
    env = {key.removeprefix("env."): value for key, value in found.items()}
    prompt = _prompt(option, file) if file else None
    return Side(model, git, env, _prices(option, prices) if prices else None, file, prompt)


def _prompt(option: str, file: str) -> str:
    path = Path(file).expanduser()
    text = decode(read_bytes(path), path).strip()
    if not text:
        raise ConfigError(f"{option}: {file} is empty. Write the system text in it.")
    return text


def _prices(option: str, text: str) -> Prices:
    try:
        sent, received = map(float, text.split("/"))
        return Prices(input=sent, output=received, cached_input=None)
    except ValueError:
        raise ConfigError(
            f"{option}: write what a million tokens cost, in and out, as in prices=2.5/10."
        ) from None
