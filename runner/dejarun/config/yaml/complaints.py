"""Validation errors, in words that say what to do next."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from dejarun.config.yaml.document import Keys

_MOST_CHOICES = 25
_WANTED = {
    "string": "text",
    "path": "a path",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "list": 'a list, as in [a, b] or with "- " before each item',
    "tuple": 'a list, as in [a, b] or with "- " before each item',
    "dict": 'a mapping of "key: value" lines',
    "model": 'a mapping of "key: value" lines',
}
_BOUNDS = {
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "string_too_long": "at most {max_length} characters long",
    "string_pattern_mismatch": "text that matches {pattern}",
}


def did_you_mean(word: str, words: Iterable[str]) -> str:
    known = sorted(set(words))
    if close := get_close_matches(word.lower().replace("-", "_"), known, n=1):
        return f'Did you mean "{close[0]}"?'
    rest = len(known) - _MOST_CHOICES
    listed = ", ".join(known[:_MOST_CHOICES]) + (f" or {rest:,} more" if rest > 0 else "")
    return f"Use one of: {listed}."


def complain(
    errors: list[tuple[Keys, ErrorDetails]], model: type[BaseModel]
) -> Iterator[tuple[Keys, str]]:
    messages = [(keys, error, _message(keys, error, model)) for keys, error in errors]
    for keys, error, message in messages:
        if error["type"] == "missing":
            # A misspelt key is one mistake, not two.
            hint = f'Did you mean "{error["loc"][-1]}"?'
            if any(at[:-1] == keys and text.endswith(hint) for at, _, text in messages):
                continue
        elif _wanted(error) and any(
            (at[: len(keys)] == keys and not _wanted(other)) or (at[:-1] == keys and at != keys)
            for at, other, _ in messages
        ):
            continue  # another member of a union came closer
        yield keys, message


def _message(keys: Keys, error: ErrorDetails, model: type[BaseModel]) -> str:
    kind, context, subject = error["type"], error.get("ctx", {}), _subject(keys)
    if kind == "extra_forbidden":
        key = str(error["loc"][-1])
        known = [name for m in _models_at(model, error["loc"][:-1]) for name in _keys_of(m)]
        return f'unknown key "{key}". {did_you_mean(key, known) if known else "Remove it."}'
    if kind == "missing":
        return f'the key "{error["loc"][-1]}" is missing or empty. Add it, with a value.'
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        return _not_a_choice(subject, error["input"], context["expected"])
    if kind == "union_tag_invalid":
        key = context["discriminator"].replace("'", '"')
        return _not_a_choice(key, context["tag"], context["expected_tags"])
    if kind == "union_tag_not_found":
        key = context["discriminator"].replace("'", '"')
        return f"the key {key} is missing. Add it, with a value."
    if kind in _BOUNDS:
        return f"{subject} must be {_BOUNDS[kind].format(**context)}."
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return f"{subject} is empty. Give it a value, or remove it."
    if wanted := _wanted(error):
        return f"{subject} must be {wanted}."
    return f"{subject}: {error['msg']}."


def _wanted(error: ErrorDetails) -> str | None:
    if error["type"].endswith(("_type", "_parsing", "_from_float", "_number")):
        return _WANTED.get(error["type"].partition("_")[0])
    return None


def choices(expected: str) -> list[str]:
    """The words in pydantic's "'a' or 'b'"."""
    return re.findall(r"'([^']*)'", expected)


def _not_a_choice(subject: str, given: object, expected: str) -> str:
    if choices(expected) and isinstance(given, str):
        return f'{subject} cannot be "{given}". {did_you_mean(given, choices(expected))}'
    return f"{subject} must be {expected.replace(chr(39), '').lower()}."


def _subject(keys: Keys) -> str:
    if not keys:
        return "the file"
    if isinstance(keys[-1], int):
        return f"item {keys[-1] + 1} of {_subject(keys[:-1])}"
    return f'"{keys[-1]}"'


def is_optional(model: type[BaseModel], keys: Keys) -> bool:
    """Whether these lead to a key with a default, and not into a free-form value."""
    models, fields = [model], []
    for step in (step for step in keys if isinstance(step, str)):
        fields = [m.model_fields[step] for m in models if step in m.model_fields]
        models = [inner for field in fields for inner in _models_in(field.annotation)]
    return isinstance(keys[-1], str) and any(not field.is_required() for field in fields)


def _models_at(model: type[BaseModel], location: Keys) -> list[type[BaseModel]]:
    models = [model]
    for step in location:
        fields = [found for m in models if (found := _keys_of(m).get(str(step)))]
        inner = [found for annotation in fields for found in _models_in(annotation)]
        members = [m for m in models if step == m.__name__ or step in _tags(m)]
        models = inner or members or models
    return models


def _keys_of(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _tags(model: type[BaseModel]) -> list[Any]:
    literals = [hint for hint in _keys_of(model).values() if get_origin(hint) is Literal]
    return [tag for hint in literals for tag in get_args(hint)]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
