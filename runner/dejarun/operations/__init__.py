"""What a person asks of a deployment, from the command line or the web."""
