"""How much redaction misses, and how much it hides for nothing.

python -m benchmarks.redaction_rates [--show]
"""

import json
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from benchmarks import unseen_spellings as unseen
from dejarun.redaction.detect import find_secrets
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from tests.support import tau
from tests.support.leaks import leaks

SECRETS, SEED = 20_000, 2026  # the tests use another seed
SHOW = "--show" in sys.argv


def missed():
    left = Counter()
    for leak in leaks(SECRETS, SEED):
        stored = json.dumps(Redactor().value(leak.value))
        if any(part in stored for part in leak.parts):
            left[leak.spelling] += 1
            if SHOW:
                print(f"  {leak.spelling}, {leak.carrier}: {stored}")
    print(f"{left.total():,} of {SECRETS:,} generated secrets stay in part or whole")


def on_unseen_spellings():
    def is_left(value):
        stored = json.dumps(Redactor().value(value))
        return any(part in stored for part in (unseen.S, unseen.NAME, unseen.STREET))

    for what, values, is_wrong in [
        ("secrets stay", unseen.SECRETS, is_left),
        ("names or streets stay", unseen.PEOPLE, is_left),
        ("harmless values change", unseen.HARMLESS, lambda value: Redactor().value(value) != value),
    ]:
        wrong = [*filter(is_wrong, values)]
        print(
            f"Of later spellings, {len(wrong)} of {len(values)} {what}", *wrong * SHOW, sep="\n  "
        )


def hidden(texts):
    """How many values of each kind are hidden, other than e-mail addresses."""
    kinds, seen = Counter(), set()
    for text in texts:
        data = json.dumps(text, ensure_ascii=False).encode(errors="replace")
        for span in find_secrets(data, rules_from()):
            if span.kind != "email" and span.value not in seen:
                seen.add(span.value)
                kinds[span.kind] += 1
                if SHOW:
                    print(
                        "  ", span.kind, span.value[:40], data[max(0, span.start - 50) : span.start]
                    )
    return dict(kinds)


def needless():
    root = Path(sysconfig.get_path("stdlib"))
    others = {"site-packages", "test", "tests", "idle_test"}  # tests hold real-looking secrets
    files = [file for file in sorted(root.rglob("*.py")) if others.isdisjoint(file.parts)]
    texts = [file.read_text(errors="replace") for file in files]
    lines = sum(text.count("\n") for text in texts)
    print(f"Values hidden in {lines:,} lines of the standard library: {hidden(texts)}")
    messages = [message for run in tau.runs() for message in run["messages"]]
    print(f"Values hidden in {len(messages):,} messages of the public runs: {hidden(messages)}")


if __name__ == "__main__":
    on_unseen_spellings()
    missed()
    needless()
