"""Why a message was not delivered."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    error: str
    refused: bool = False  # the receiver is up, and may never take this message
    retry_after: float = 0
