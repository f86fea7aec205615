"""A loaded trace, from which calls are matched and answered."""
