"""JSON Schemas for editors. `python -m dejarun.config.schema FOLDER` writes them."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from dejarun.config.loading import SPECS
from dejarun.config.specs.settings import Settings
from dejarun.config.specs.suites import CallLimit, CallPattern, Phrase

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_NOTHING = {"type": "null"}
_SHORT_FORMS: dict[type, JsonSchemaValue] = {
    CallPattern: {"type": ["string", "number"]},
    CallLimit: {"anyOf": [{"type": "integer"}, _VARIABLE]},
    Phrase: {"type": ["string", "number", "boolean"]},
}


class _AsPeopleWriteIt(GenerateJsonSchema):
    """A schema that allows all that the loader does, so that an editor never marks a good file."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().default_schema(schema)
        if not isinstance(schema.get("default"), str | int | float):
            found.pop("default", None)
        return found

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), _VARIABLE]}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), _VARIABLE]}

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off"]}, _VARIABLE]}

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().literal_schema(schema)
        return {"anyOf": [found, _VARIABLE]} if "enum" in found else found

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().function_before_schema(schema)
        if found.get("type") == "array":  # one item may stand for the list
            return {"anyOf": [found, found["items"]]}
        return found

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().model_schema(schema)
        for key, value in found["properties"].items():
            if key not in found.get("required", ()):
                _allow_nothing(value)
        short = _SHORT_FORMS.get(schema["cls"])
        return {"anyOf": [found, short]} if short else found

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().dict_schema(schema)
        if isinstance(values := found.get("additionalProperties"), dict):
            _allow_nothing(values)
        return found


def _allow_nothing(value: JsonSchemaValue) -> None:
    """Let a key's schema take null, since a key with nothing after it counts as left out."""
    if "$ref" in value or "const" in value:
        value["anyOf"] = [
            {key: value.pop(key) for key in ("$ref", "const", "type") if key in value}
        ]
    if "anyOf" in value and _NOTHING not in value["anyOf"]:
        value["anyOf"] = [*value["anyOf"], _NOTHING]
    if kinds := value.get("type"):
        value["type"] = [*([kinds] if isinstance(kinds, str) else kinds), "null"]


def schemas() -> dict[str, str]:
    """Return the text of each schema, by file name."""
    models: dict[str, type[BaseModel]] = {"config": Settings}
    models.update(SPECS.items())
    return {f"{name}.json": _text(name, model) for name, model in models.items()}


def _text(name: str, model: type[BaseModel]) -> str:
    schema = {
        "$schema": GenerateJsonSchema.schema_dialect,
        **model.model_json_schema(schema_generator=_AsPeopleWriteIt),
        "title": f"dejarun {name} file",
        "patternProperties": {"^x-": {"description": "Ignored. A place for YAML anchors."}},
    }
    if "required" not in schema:  # the file may hold only comments
        _allow_nothing(schema)
    return json.dumps(schema, indent=2) + "\n"


def _write(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in schemas().items():
            (folder / file).write_text(text, encoding="utf-8")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}. Name a folder that can be written.")


if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m dejarun.config.schema")
    parser.add_argument("folder", type=Path, help="where to write the JSON Schemas")
    _write(parser.parse_args().folder)
