"""Print the table of docs/performance.md: python -m benchmarks [NAME...]"""

import subprocess
import sys

# A process each: a replay's audit hook cannot be removed, and would slow those that follow.
NAMES = [
    *("calls", "peers", "stalls", "long_texts", "whole_runs", "real_runs"),
    *("eval_trials", "direct_trials", "canary", "observed", "many_traces", "importing"),
]

print("| Work | Measured |\n| --- | --- |", flush=True)
chosen = sys.argv[1:] or NAMES
sys.exit(max(abs(subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])) for name in chosen))
