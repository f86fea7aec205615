"""The kinds of run. Each decides whether a call is live, recorded, stubbed or blocked."""
