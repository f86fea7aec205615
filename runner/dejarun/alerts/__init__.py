"""From results to incidents, and from incidents to the people who must know."""
