"""Record the tools that a framework runs, though they have no decorator."""
