"""Cases that call one of the agent's read tools."""
