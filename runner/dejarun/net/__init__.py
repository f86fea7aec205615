"""HTTP details that several parts share: event streams, compression and Retry-After."""
