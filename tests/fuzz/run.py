"""Fuzz one parser with atheris: python -m tests.fuzz.run TARGET [LIBFUZZER OPTIONS]"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dejarun"]):
    from tests.fuzz.targets import SEEDS, TARGETS

program, name, *options = sys.argv
corpus = Path("build/fuzz", name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(SEEDS[TARGETS[name]]):
    (corpus / f"seed-{number}").write_bytes(seed)
options += [f"-artifact_prefix={corpus}-", "-timeout=10", str(corpus)]
atheris.Setup([program, *options], TARGETS[name])
atheris.Fuzz()
