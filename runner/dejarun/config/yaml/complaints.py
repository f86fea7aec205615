"""The former path of `did_you_mean`."""

from dejarun.config.names import did_you_mean

__all__ = ["did_you_mean"]
