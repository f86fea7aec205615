"""JSON Schemas for editors. `python -m dejarun.config.schema FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from dejarun.config.expectations import CallLimit, CallPattern, Phrase
from dejarun.config.loading import SPECS
from dejarun.config.settings import Settings

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_SHORT_FORMS: dict[type, JsonSchemaValue] = {
    CallPattern: {"type": ["string", "number"]},
    CallLimit: {"type": "integer"},
    Phrase: {"type": ["string", "number", "boolean"]},
}


class _AsPeopleWriteIt(GenerateJsonSchema):
    """Takes what the loader takes, so that an editor never marks a good file."""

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
            if key not in found.get("required", ()) and "anyOf" not in value:
                _allow_nothing(value)
        short = _SHORT_FORMS.get(schema["cls"])
        return {"anyOf": [found, short]} if short else found


def _allow_nothing(value: JsonSchemaValue) -> None:
    """A key with nothing after it counts as left out."""
    if value.get("type") in ("array", "object"):
        value["type"] = [value["type"], "null"]


def schemas() -> dict[str, str]:
    """Each file's name and text."""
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
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    for file, text in schemas().items():
        Path(sys.argv[1], file).write_text(text, encoding="utf-8")
