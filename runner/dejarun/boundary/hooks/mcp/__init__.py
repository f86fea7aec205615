"""Hooks into the MCP client."""

# What every version of the client sends its requests through.
REQUESTS = ("mcp.client.session:ClientSession.send_request",)
