"""Disk space: amounts as people write them, and how much of it traces may take."""

import math
import os
import re

_SIZE = re.compile(r"\s*(\d[\d_]{0,24}(?:\.\d+)?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?\s*")
_MOST_RESERVED, _RESERVED_FILES = 256 * 2**20, 100


def parse_size(value: object) -> int:
    """Parse a size into bytes, or raise ValueError. A GB is 10**9 bytes, and a GiB 2**30."""
    found = _SIZE.fullmatch(str(value).lower())
    if not found:
        raise ValueError(f'"{value}" is not a size. Give a number of bytes, or as in 500MB or 2GB.')
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    size = round(float(found[1].replace("_", "")) * (1024 if found[3] else 1000) ** power)
    if size < 1000:
        raise ValueError(f'"{value}" would hold no trace. Give a unit, as in 500MB or 2GB.')
    return int(size)


def room(folder: str) -> float:
    """The bytes that are free above a reserve for the agent: 5% of the disk, up to 256 MiB."""
    disk = os.statvfs(folder) if hasattr(os, "statvfs") else None
    if disk is None or not disk.f_blocks:  # some mounted volumes give no figures
        return math.inf
    if disk.f_files and disk.f_favail < min(disk.f_files // 20, _RESERVED_FILES):
        return 0
    reserve = min(disk.f_blocks * disk.f_frsize // 20, _MOST_RESERVED)
    return disk.f_bavail * disk.f_frsize - reserve
