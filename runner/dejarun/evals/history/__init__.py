"""A run beside the earlier ones: drift, changed behaviour and notices."""
