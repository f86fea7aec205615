"""Compare what an MCP server lists: its tools, its prompts and its instructions."""

from collections.abc import Iterator
from typing import Any

from dejarun.canary.baseline.schemas import SchemaComparison, changed_text
from dejarun.canary.findings import breaking, notice
from dejarun.paths import format_path
from dejarun.results import Finding

Entry = dict[str, Any]


def is_listing(value: Any) -> bool:
    groups = [value.get(key) for key in ("tools", "prompts")] if isinstance(value, dict) else [None]
    return all(type(g) is dict and all(type(x) is dict for x in g.values()) for g in groups)


def compare_listings(old: Entry, new: Entry) -> Iterator[Finding]:
    texts = old.get("instructions"), new.get("instructions")
    yield from changed_text("the text of the server's instructions", "$.instructions", *texts)
    for kind in ("tool", "prompt"):
        before, after = old.get(f"{kind}s", {}), new.get(f"{kind}s", {})
        for name in before | after:
            who, path = f'the {kind} "{name}"', format_path((f"{kind}s", name))
            if name not in after:
                gone = "tool_removed" if kind == "tool" else "prompt_removed"
                yield breaking(gone, f"{who} was removed", path=path)  # type: ignore[arg-type]
            elif name not in before:
                yield notice(
                    "tool_added" if kind == "tool" else "prompt_added", f"{who} is new", path=path
                )
            else:
                yield from _entries(who, path, before[name], after[name])


def _entries(who: str, path: str, old: Entry, new: Entry) -> Iterator[Finding]:
    texts = old.get("description"), new.get("description")
    yield from changed_text(f"the description of {who}", f"{path}.description", *texts)
    if old.get("read_only") and not new.get("read_only"):
        remedy = "If dejarun.configure lists it as a read, check that it still is one."
        yield breaking(
            "read_only_withdrawn", f"{who} no longer says that it only reads", remedy, path=path
        )
    yield from SchemaComparison(who, f"{path}.input", old.get("input"), new.get("input")).findings()
    if old.get("output"):
        outputs = old["output"], new.get("output")
        yield from SchemaComparison(who, f"{path}.output", *outputs, is_output=True).findings()
