"""The words and small helpers that every part shares. None of them imports another part."""
