"""The services that alerts are sent to, one file each. config/specs/receivers.py lists them."""
