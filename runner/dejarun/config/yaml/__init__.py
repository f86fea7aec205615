"""Former paths of `config.document` and `config.names`."""
