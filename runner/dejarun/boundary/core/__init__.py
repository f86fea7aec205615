"""What every mode builds on: runs, calls, declarations, settings and the recorder."""
