"""An MCP server. As a program it speaks stdio. It notes each start and call in crm.log."""

from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel


class Customer(BaseModel):
    id: str
    plan: str


def build(log, name="crm", **options):
    server = MCPServer(name, instructions="Be brief.", log_level="CRITICAL", **options)

    @server.tool()
    def get_customer(customer_id: str) -> Customer:
        log(f"get_customer {customer_id}")
        if customer_id == "nobody":
            raise LookupError(customer_id)
        return Customer(id=customer_id, plan="free")

    @server.tool()
    def set_plan(customer_id: str, plan: str) -> Customer:
        log(f"set_plan {customer_id}")
        return Customer(id=customer_id, plan=plan)

    @server.tool()
    async def announce(context: Context) -> None:
        await context.notify_tools_changed()

    @server.resource("crm://plans")
    def plans() -> str:
        return f"{name}: free, pro"

    return server


def _append(line):
    with Path("crm.log").open("a") as file:
        print(line, file=file)


if __name__ == "__main__":
    _append("started")
    build(_append).run()
