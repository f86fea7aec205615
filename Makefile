PYTHON ?= python3
VENV ?= .venv
SECONDS_EACH ?= 60
BIN := $(VENV)/bin
LOWEST := build/lowest
SAMPLE := tests/recording tests/redaction tests/config tests/store tests/demo tests/cli/test_app.py \
	tests/canary/test_comparing.py tests/daemon/test_scheduler.py tests/report/test_pages.py
PEERS := build/peers
FRAMEWORKS := build/frameworks
OLDEST := build/oldest
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

# Tests start many processes, and without bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-public-data test-frameworks test-oldest test-cluster test-lowest lint check-wheel bench fuzz constraints

run: $(VENV)/.with-notify
	$(BIN)/dejarun demo

test: $(VENV)/.with-test
	$(PYTEST)

test-public-data: $(VENV)/.with-test
	$(PYTEST) -m public_data

# The heavy packages have an environment of their own, so that `make test` is quick to install.
test-frameworks: $(FRAMEWORKS)/.ready
	$(FRAMEWORKS)/bin/pytest -q -n auto --maxprocesses 4 --dist loadgroup tests/heavy/test_*.py

$(FRAMEWORKS)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet --disable-pip-version-check -c constraints.txt \
		-e '.[test-frameworks]'
	@touch $@

# The hooks on the oldest version of each library that they support, and the recipes in the docs.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/pytest -q -n auto --maxprocesses 4 tests/heavy/recipes \
		tests/heavy/test_versions.py tests/heavy/test_stores.py tests/heavy/test_aiohttp.py \
		tests/heavy/test_pauses_and_hand_offs.py tests/frameworks/test_http_bodies.py

$(OLDEST)/.ready: pyproject.toml .ci/oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --no-compile --no-deps \
		-r .ci/oldest.txt -e .
	@touch $@

# The tests start their own servers, on loopback. The store's run on SQLite, then on PostgreSQL.
test-cluster: $(VENV)/.with-test-cluster
	.ci/install-servers
	$(PYTEST) tests/store
	$(BIN)/python -m tests.support.servers $(PYTEST) tests/store tests/alerts
	$(BIN)/pytest -q -n 3 --dist loadgroup -m 'not real_model' tests/cluster

# A sample of the tests, on the lowest version of each direct dependency that pyproject.toml allows.
# The published schemas are in the notation of the pinned pydantic, so only `make test` checks them.
test-lowest: $(LOWEST)/.ready
	$(LOWEST)/bin/pytest -q -n auto --maxprocesses 4 --dist loadgroup $(SAMPLE) \
		-k "not schemas_are_current"

$(LOWEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) .ci/lowest-versions > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --disable-pip-version-check -r $(LOWEST)/pins.txt -e . \
		email-validator hypothesis jsonschema pytest pytest-xdist trustme
	@touch $@

lint: $(VENV)/.with-test $(VENV)/.with-cluster $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: $(VENV)/.with-lint
	PYTHON=$(abspath $(BIN))/python .ci/check-wheel

bench: $(PEERS)/.ready
	$(PEERS)/bin/python -m benchmarks

fuzz: $(PEERS)/.ready
	for target in trace stream redaction path robots; do \
		$(PEERS)/bin/python -m tests.fuzz.run $$target -max_total_time=$(SECONDS_EACH) || exit; done

$(PEERS)/.ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --disable-pip-version-check -e . -r benchmarks/requirements.txt
	@touch $@

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dejarun needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)

# Installs the package with one of its extras.
$(VENV)/.with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@

# Pins every extra, for every platform, at the versions that resolve today. Needs uv.
constraints:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet -o constraints.txt
	uv pip compile pyproject.toml .ci/oldest.in --universal --python-version 3.11 \
		--no-header --no-annotate --quiet -o .ci/oldest.txt
