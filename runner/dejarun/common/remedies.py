"""What to do about a finding that brings no remedy of its own."""

from dejarun.common.codes import Code

REMEDIES: dict[Code, str] = {}
