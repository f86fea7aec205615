"""Adding cases and recording their baselines."""
