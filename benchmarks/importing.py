"""Importing a gigabyte of spans: its peak memory, and its cost beside an eighth as much.

The runs' first spans come first and their roots last, so no run is whole until the file ends.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import row
from tests.importing.exports import MESSAGES, lines, otlp, spans
from tests.support.cli import Project

SIZE = int(float(sys.argv[1]) * 1e9) if sys.argv[1:] else 10**9
POLICY = {"role": "system", "content": "Look an order up before you refund it. " * 200}


def write_export(path, size):
    marker = "f" * 32
    parts = [lines(otlp(each)) for each in spans(marker, messages=[POLICY, *MESSAGES[1:]])]
    runs = size // sum(map(len, parts))
    with path.open("wb") as file:
        for part in parts:
            file.writelines(part.replace(marker.encode(), b"%032x" % (n + 1)) for n in range(runs))
    return runs


def measured(size):
    """The runs, the CPU seconds and the peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        runs = write_export(Path(folder, "export"), size)
        with Project(folder).start("import", "export") as process:
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0 and f"Imported {runs:,} runs." in process.stdout.read()
    return runs, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    (_, small, _), (runs, seconds, megabytes) = measured(SIZE // 8), measured(SIZE)
    work = f"Importing {SIZE / 1e9:g} GB of spans ({runs:,} runs)"
    row(f"{work}, peak memory", f"{megabytes:.0f} MB", "under 300 MB", megabytes < 300)
    growth = seconds / (8 * small)
    figures = f"{growth:.2f}x ({seconds:.0f} s in all)"
    row(f"{work}, cost per byte against an eighth", figures, "at most 1.25x", growth <= 1.25)
