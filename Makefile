PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := orchestrator agents credentials relations store
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/python -m pytest --dist worksteal -q

unexport PYTHONDONTWRITEBYTECODE  # or every process that a test starts compiles the source again

.PHONY: demo test test-long test-oldest lint docs bench bench-gateway bench-injection constraints
# Or a failed resolve would leave build/oldest.txt empty, and the next run would test the newest versions.
.DELETE_ON_ERROR:

demo: $(VENV)/installed
	$(BIN)/counterfoil demo

# Three workers keep two cores busy, since many tests wait for a server.
test: $(VENV)/installed-dev
	$(PYTEST) -n 3 -m "not long" $(ARGS)

test-long: $(VENV)/installed-dev
	$(PYTEST) -n 2 -m long $(ARGS)

test-oldest:
	$(MAKE) test test-long VENV=$(VENV)-oldest CONSTRAINTS=build/oldest.txt

# An extra may need more than our own lower bound, so a resolver finds the lowest versions that fit together.
build/oldest.txt: pyproject.toml
	mkdir -p build
	$(PYTHON) -m venv build/uv && build/uv/bin/python -m pip install --quiet uv
	sed -n '/^dependencies/,/^dev = /p' $< | grep -o '[a-z0-9-]*>=[0-9.]*' > build/lower-bounds.in
	build/uv/bin/uv pip compile --quiet --python-version 3.11 --resolution lowest-direct --no-header --no-annotate \
		build/lower-bounds.in > $@

# mypy can't follow an editable install, so it gets links that give the folders their installed names.
# It runs beside them, because from here our folder `agents` would hide the OpenAI Agents SDK.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed/counterfoil
	for p in $(PACKAGES); do ln -sfn ../../../$$p build/typed/counterfoil/$$p; done
	cd build/typed && $(abspath $(BIN))/mypy --strict --config-file ../../pyproject.toml
	$(BIN)/lint-imports

docs: $(VENV)-docs/installed
	$(VENV)-docs/bin/python .ci/gather_manual.py
	$(VENV)-docs/bin/zensical build --strict --clean
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

# The peers pin versions of their own, so they get an environment of their own.
bench: $(VENV)/installed $(VENV)-peers/installed
	bash .ci/install-release
	$(BIN)/python -m benchmarks.compare --peers-python $(VENV)-peers/bin/python $(ARGS)

bench-gateway: $(VENV)/installed-dev $(VENV)-gateway/installed
	$(BIN)/python -m benchmarks.gateway --fastmcp-python $(VENV)-gateway/bin/python $(ARGS)

bench-injection: $(VENV)-injection/installed
	$(VENV)-injection/bin/python -m benchmarks.injection $(ARGS)

constraints: $(VENV)/installed-dev
	$(INSTALL) uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml -o constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable ".[server]"
	touch $@

$(VENV)/installed-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/installed

$(VENV)-peers/installed $(VENV)-gateway/installed: $(VENV)-%/installed: benchmarks/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)-docs/installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet zensical==0.1.6
	touch $@

# AgentDojo needs versions that constraints.txt rules out.
$(VENV)-injection/installed: benchmarks/injection.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)-injection
	$(VENV)-injection/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@
