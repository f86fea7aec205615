"""Hooks into the MCP client."""
