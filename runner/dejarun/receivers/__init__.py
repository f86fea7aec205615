"""The services that alerts are sent to, one file each. config/specs/settings.py lists them."""
