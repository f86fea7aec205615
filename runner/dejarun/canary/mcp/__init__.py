"""Cases that list what an MCP server offers, and call none of it."""
