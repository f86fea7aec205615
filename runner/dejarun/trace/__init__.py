"""The trace file: events, values, redaction, reading, writing and retention."""
