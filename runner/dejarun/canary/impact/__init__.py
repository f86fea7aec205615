"""Whether a change breaks the agent: the same change is made to its recordings, and replayed."""
