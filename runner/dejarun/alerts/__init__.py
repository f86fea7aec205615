"""Alerts: results open incidents, and incidents send messages to the people who must know."""
