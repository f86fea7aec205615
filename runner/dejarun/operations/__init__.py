"""The operations that the command line and the web API share."""
