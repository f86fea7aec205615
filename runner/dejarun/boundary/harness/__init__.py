"""Importing and calling the user's code for a job or a command."""
