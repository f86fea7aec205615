"""Reading what a third party answered."""
