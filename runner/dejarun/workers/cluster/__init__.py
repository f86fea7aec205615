"""Workers on other machines, reached through Redis."""
