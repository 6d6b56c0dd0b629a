PYTHON ?= python3
PORT ?= 5006

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DESKTOP := $(DISPLAY)$(WAYLAND_DISPLAY)$(filter Darwin,$(shell uname))

.PHONY: serve test test-floors floors lint reference cuda

serve: .venv/.app
	@{ command -v c++ || command -v g++ || command -v clang++; } >/dev/null || $(INSTALL) ziglang
	@if nvidia-smi -L >/dev/null 2>&1; then \
		$(MAKE) --no-print-directory cuda || echo "GPU set-up failed; starting on the CPU."; fi
	exec $(BIN)/workbench serve --port $(PORT) $(if $(DESKTOP),--show)

test: .venv/.dev
	scripts/install-chromium $(BIN)/python
	$(BIN)/python scripts/build_pycuda.py --install --if-toolkit
	$(BIN)/python -m compileall -q workbench
	@if command -v micromamba >/dev/null; then $(MAKE) --no-print-directory floors; else \
		echo "No micromamba, so the oldest supported releases will not be tested."; fi
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-floors: .floors/.built
	.floors/lowest/bin/python -m pytest -p tests.floors.absent --ignore tests/floors \
		--numprocesses 2 --dist loadfile $(ARGS)

floors: .floors/.built

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.dev
	$(BIN)/python scripts/write_reference.py
	$(BIN)/python -m tests.release.surface

cuda: .venv/.cuda

.venv/.app: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The pinned versions need Python 3.11 or newer, as in: make serve PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time, torch makes this take a few minutes."
	$(INSTALL) --editable '.[curand,formats]' setuptools wheel
	$(BIN)/python -m compileall -q workbench
	@touch $@

.venv/.dev: .venv/.app
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps bsuite
	@touch $@

.floors/.built: pyproject.toml scripts/build_floors.py | .venv/.dev
	$(BIN)/python scripts/build_floors.py
	@touch $@

.venv/.cuda: .venv/.app
	$(BIN)/python scripts/build_pycuda.py --install
	$(INSTALL) --editable '.[cuda]'
	@touch $@
