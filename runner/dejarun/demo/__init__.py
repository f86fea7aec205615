"""The example: a support agent, and the loopback world that it lives in."""
