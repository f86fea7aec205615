"""The code that runs in the agent's process."""
