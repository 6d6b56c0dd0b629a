PYTHON ?= python3
PORT ?= 5006

BIN := .venv/bin
# PyPI's torch is for CUDA 13, which needs driver 580 and compute capability 7.5. This is not empty
# if a GPU lacks either, and CUDA 12.6 would serve it.
CUDA_12 := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '{ driver = $$1 + 0; card = $$2 + 0 } \
		driver >= 525 && card >= 6 && card < 10 && (driver < 580 || card < 7.5)')
PINS := $(if $(CUDA_12),.venv/cuda-12.txt,constraints.txt)
EXTRAS := $(if $(CUDA_12),formats,curand,formats)
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(PINS)
DESKTOP := $(DISPLAY)$(WAYLAND_DISPLAY)$(filter Darwin,$(shell uname))

.PHONY: serve test test-floors test-cuda-12 floors lint reference cuda pycuda

serve: .venv/.app
	@{ command -v c++ || command -v g++ || command -v clang++; } >/dev/null || $(INSTALL) ziglang
	@if nvidia-smi -L >/dev/null 2>&1; then \
		$(MAKE) --no-print-directory cuda || echo "CUDA's headers were not installed."; fi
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

test-cuda-12: .venv/.dev
	scripts/test-cuda-12 $(BIN)/python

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

pycuda: .venv/.app
	$(BIN)/python scripts/build_pycuda.py --install

.venv/cuda-12.txt: constraints.txt
	mkdir -p .venv
	grep -Ev '^(cuda|nvidia)-' $< > $@

.venv/.app: pyproject.toml $(PINS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The pinned versions need Python 3.11 or newer, as in: make serve PYTHON=python3.12"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time, torch makes this take a few minutes."
ifneq ($(CUDA_12),)
	$(INSTALL) --extra-index-url https://download.pytorch.org/whl/cu126 \
		"$$(grep ^torch== $(PINS))+cu126" || echo "There is no torch for this GPU; the CPU will serve."
endif
	$(INSTALL) --editable '.[$(EXTRAS)]' setuptools wheel
	$(BIN)/python -m compileall -q workbench
	@touch $@

.venv/.dev: .venv/.app
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps bsuite
	@touch $@

.floors/.built: pyproject.toml scripts/build_floors.py | .venv/.dev
	$(BIN)/python scripts/build_floors.py
	@touch $@

# Only headers, for the user's own kernels. Those of the workbench need nothing beyond torch.
.venv/.cuda: .venv/.app
	$(INSTALL) nvidia-cuda-cccl$(if $(CUDA_12),-cu12)
	@touch $@
