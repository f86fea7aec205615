"""Finding secrets, and putting stand-ins in their place."""
