"""How much redaction misses, and how much it hides for nothing.

python -m benchmarks.redaction_rates [--show]
"""

import json
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from dejarun.redaction.detect import find_secrets
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.trace.scan import scan
from tests.support import tau
from tests.support.leaks import leaks

SECRETS, SEED = 20_000, 2026  # the tests use another seed
SHOW = "--show" in sys.argv


def missed(rules):
    left, unflagged = Counter(), 0
    for leak in leaks(SECRETS, SEED):
        stored = json.dumps({"result": Redactor(rules).value(leak.value)})
        if any(part in stored for part in leak.parts):
            left[leak.spelling] += 1
            unflagged += not scan(stored, {})
            if SHOW and rules.version > 1 and left[leak.spelling] < 4:
                print(f"  {leak.spelling}, {leak.carrier}: {stored}")
    print(f"Rules {rules.version}: {left.total():,} of {SECRETS:,} secrets stay in part or whole")
    print(f"  scan passes {unflagged:,} of those. Most: {left.most_common(5)}")


def hidden(texts, rules):
    """Each value that is hidden, other than an address."""
    for text in texts:
        data = json.dumps(text, ensure_ascii=False).encode(errors="replace")
        for span in find_secrets(data, rules):
            if span.kind != "email":
                yield span.value
                if SHOW and rules.version > 1:
                    print("  ", data[max(0, span.start - 50) : span.end + 10][:150])


def needless(rules):
    root = Path(sysconfig.get_path("stdlib"))
    others = {"site-packages", "test", "tests", "idle_test"}  # tests hold real-looking secrets
    files = [file for file in sorted(root.rglob("*.py")) if others.isdisjoint(file.parts)]
    texts = [file.read_text(errors="replace") for file in files]
    lines, count = sum(text.count("\n") for text in texts), len([*hidden(texts, rules)])
    print(f"  {count:,} values hidden in {lines:,} lines of the standard library")
    messages = [message for run in tau.runs() for message in run["messages"]]
    count = len([*hidden(messages, rules)])
    print(f"  {count:,} values hidden in {len(messages):,} messages of the public runs")


if __name__ == "__main__":
    for version in (1, 2):
        missed(rules_from(version=version))
        needless(rules_from(version=version))
