"""Which cases an eval has: listed, seeded from failures, and reference runs."""
