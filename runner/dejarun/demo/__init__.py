"""The demo: a support agent, and a loopback server for everything that it calls."""
