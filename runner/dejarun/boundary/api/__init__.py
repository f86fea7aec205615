"""The decorators and functions that `dejarun` exports."""
