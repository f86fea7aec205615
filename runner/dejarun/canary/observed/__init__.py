"""Cases that watch the results in production's traces, and send no request."""
