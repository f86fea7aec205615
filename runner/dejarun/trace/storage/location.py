"""Tells a path from the URL of an object store, and checks the URL."""

import os
import re

from dejarun.errors import ConfigError

# Azure names a container as container@account.
_URL = re.compile(r"(abfss?://[\w-]+@|[a-z][a-z0-9+]*://)[^@?#*\[\]\x00-\x1f]+")


def is_url(location: str | os.PathLike[str]) -> bool:
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


def as_path(location: str | os.PathLike[str]) -> str:
    return os.fspath(location).removeprefix("file://")


def checked_url(url: str) -> str:
    """Check a URL for traces.

    It is logged and stored, so it may hold no secret, and the error never quotes it.
    """
    if not _URL.fullmatch(url.rstrip("/")) or url.startswith(("http://", "https://")):
        raise ConfigError(
            "A URL for traces looks like s3://bucket/prefix, with no password, query or wildcard. "
            "Give credentials and the endpoint in the environment, as in AWS_ACCESS_KEY_ID and "
            "AWS_ENDPOINT_URL."
        )
    return url.rstrip("/")
