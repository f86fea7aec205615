"""Run a named function on plain data, in another process."""
