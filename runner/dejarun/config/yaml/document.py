"""The former path of `config.document`."""

from dejarun.config.document import shown, shown_location

__all__ = ["shown", "shown_location"]
