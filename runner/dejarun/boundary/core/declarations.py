"""The tools and agents that this process has defined. The latest of a name wins."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dejarun.boundary.api.agent import Agent
    from dejarun.boundary.api.tool import Tool

tools: dict[str, dict[str, "Tool"]] = {}  # by name, then by where it is defined
agents: dict[str, "Agent"] = {}


def add_tool(tool: "Tool") -> None:
    namesakes = {t.target: t for t in tools.get(tool.name, {}).values() if t.target != tool.target}
    tools[tool.name] = namesakes | {tool.target: tool}


def latest_tools() -> list["Tool"]:
    return [next(reversed(namesakes.values())) for namesakes in list(tools.values())]


def argument_names() -> dict[str, set[str] | None]:
    """By tool, the names that its recorded arguments can have."""
    return {
        name: {argument for tool in namesakes.values() for argument in tool.argument_names()}
        for name, namesakes in list(tools.items())
    }
