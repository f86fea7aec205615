"""The types and small helpers that all packages share. They import no other package."""
