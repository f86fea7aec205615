"""Where traces are kept: a folder or an object store."""
