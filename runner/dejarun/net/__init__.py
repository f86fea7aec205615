"""HTTP details that several parts share: the client, event streams and compression."""
