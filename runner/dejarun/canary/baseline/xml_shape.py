"""The shape of XML: which elements, attributes and texts there are.

One element and a run of them are the same thing, so no list is ever retyped.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from dejarun.canary.baseline.shape import Shape, columns_of, missing
from dejarun.canary.findings import notice
from dejarun.paths import JsonPath, format_path, without
from dejarun.results import Finding


def learn_xml(values: list[Any]) -> Shape:
    elements = _elements(values)
    shape = Shape({"array" if any(type(value) is list for value in values) else "object"})
    for name, column in columns_of(elements).items():
        shape.fields[name] = Shape({"string"}) if name[0] in "@#" else learn_xml(column)
        shape.fields[name].optional = len(column) < len(elements)
    return shape


def compare_xml(shape: Shape, values: list[Any], ignore: Sequence[JsonPath]) -> list[Finding]:
    for path in ignore:
        values = [without(value, path) for value in values]
    names = [tuple(step for step in path if isinstance(step, str)) for path in ignore]
    return list(_compare(shape, values, (), names))


def _compare(
    shape: Shape, values: list[Any], path: JsonPath, ignore: Sequence[JsonPath]
) -> Iterator[Finding]:
    elements = _elements(values)
    columns = columns_of(elements)
    added = [name for name in columns if name not in shape.fields]
    for name, known in shape.fields.items():
        column = columns.get(name, [])
        may_be_empty = "array" in known.types and not added  # else it was renamed
        if len(column) < len(elements) and not (known.optional or may_be_empty):
            yield from missing((*path, name), len(column), len(elements), ignore)
        if column and name[0] not in "@#":
            yield from _compare(known, column, (*path, name), ignore)
    for name in added:
        place = format_path((*path, name))
        yield notice("field_added", f"{place} is new", path=place)


def _elements(values: list[Any]) -> list[dict[str, Any]]:
    each = (item for value in values for item in (value if type(value) is list else [value]))
    return [item if type(item) is dict else {"#text": item} if item else {} for item in each]
