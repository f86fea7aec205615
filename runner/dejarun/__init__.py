"""Record agent runs at the tool boundary, and make them happen again."""
