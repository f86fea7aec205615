"""Moved to tape/wrapping.py."""

from dejarun.boundary.tape.wrapping import wrap as wrap
