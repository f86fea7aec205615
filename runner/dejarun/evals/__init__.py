"""Live evals: a live model against recorded tools."""
