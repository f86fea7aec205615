"""A side of a comparison: what differs from the suite as it stands."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from dejarun.config.specs.evals import Prices
from dejarun.errors import ConfigError
from dejarun.redaction.redactor import Redactor

_KEY = r"(?:model|git|prices|env\.[^\s=,]*)\s*="
_FORMS = "model=NAME, env.KEY=VALUE, git=REF or prices=INPUT/OUTPUT"


@dataclass
class Side:
    """With nothing set, the suite as it stands."""

    model: str | None = None
    git: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    prices: Prices | None = None

    def label(self, redactor: Redactor) -> str:
        parts = [f"model={self.model}"] * bool(self.model) + [f"git={self.git}"] * bool(self.git)
        parts += [f"env.{key}={value}" for key, value in redactor.value(self.env).items()]
        return redactor.text(" ".join(parts)) or "the suite as it stands"


def parse_side(option: str, given: Sequence[str]) -> Side:
    """Parts come in options of their own, or in one, after a comma or a space."""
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
    model, git, prices = (found.pop(key, None) for key in ("model", "git", "prices"))
    env = {key.removeprefix("env."): value for key, value in found.items()}
    return Side(model, git, env, _prices(option, prices) if prices else None)


def _prices(option: str, text: str) -> Prices:
    try:
        sent, received = map(float, text.split("/"))
        return Prices(input=sent, output=received, cached_input=None)
    except ValueError:
        raise ConfigError(
            f"{option}: write what a million tokens cost, in and out, as in prices=2.5/10."
        ) from None
