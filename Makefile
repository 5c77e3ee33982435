PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# An empty value installs the latest releases that pyproject.toml allows.
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL := PIP_BUILD_CONSTRAINT=$(CONSTRAINTS) $(PIP_INSTALL) $(addprefix --constraint=,$(CONSTRAINTS)) --editable
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
LITERT_JS := build/web/node_modules/@litertjs/core

# The major.minor version of interpreter $1, or nothing if it does not run.
get_version = $(shell $1 -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)

.PHONY: install demo test test-rest test-all lint docs bench lock tools

install: .venv/.base

demo: .venv/.base
	$(BIN)/renn demo

# The quick tests, which need only Python and PyPI.
test: .venv/.test
	$(PYTEST) -m 'not tools and not slow' $(TESTS)

# The slow tests, and those that drive a real browser or a real nginx.
test-rest: .venv/.test $(LITERT_JS)
	$(PYTEST) -m 'tools or slow' $(TESTS)

test-all: .venv/.test $(LITERT_JS)
	$(PYTEST) $(TESTS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck

docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed

# uv resolves for every platform at once, and without installing the packages.
lock: $(BIN)/pip
	$(PIP_INSTALL) --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --quiet --upgrade --all-extras --universal --no-annotate \
		--python-version $(PYTHON_VERSION) --custom-compile-command 'make lock' --output-file constraints.txt

# A phony target is always out of date, so this recreates a .venv of another Python version.
ifneq ($(call get_version,$(BIN)/python),$(PYTHON_VERSION))
.PHONY: $(BIN)/pip
endif

$(BIN)/pip:
	$(if $(filter $(PYTHON_VERSION),$(call get_version,$(PYTHON))),,$(error renn-tf requires Python \
		$(PYTHON_VERSION). Install it, or set PYTHON to its path. Received: PYTHON=$(PYTHON)))
	$(PYTHON) -m venv --clear .venv

.venv/.base: pyproject.toml setup.py $(CONSTRAINTS) $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.test .venv/.docs .venv/.bench: .venv/.%: pyproject.toml setup.py $(CONSTRAINTS) $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@ .venv/.base

$(LITERT_JS): | tools
	npm install --silent --ignore-scripts --prefix build/web @litertjs/core@2.5.3

tools:
	@.ci/system-packages
