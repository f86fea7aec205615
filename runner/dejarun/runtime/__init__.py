"""What a running job is given: its context, and the answers that it may borrow."""
