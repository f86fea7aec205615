"""Reading and editing YAML, with the line of every problem."""
