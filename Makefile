PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
READY := .venv/.ready
MMCV_READY := .venv-mmcv/.ready

.PHONY: demo test lint test-without-mmdet test-mmcv test-installed benchmark benchmark-gpu

demo: $(READY)
	$(BIN)/detcurves demo

test: $(READY)
	$(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-without-mmdet: $(READY)
	$(BIN)/python -m pytest -q --without-mmdet

# With more than one thread, this environment's torch 2.1 can hang in a backward pass under load.
test-mmcv: $(MMCV_READY)
	OMP_NUM_THREADS=1 .venv-mmcv/bin/python -m pytest -q

# Installs the package into fresh environments outside the repository.
test-installed: $(READY)
	$(BIN)/python -m pytest -q --installed tests/installed

# ultrafast-pycocotools has no build for Python 3.15, so it runs in a separate environment.
benchmark: $(READY) .venv/peer/.ready
	$(BIN)/python tools/benchmark.py --peer-python .venv/peer/bin/python

benchmark-gpu: $(READY)
	$(BIN)/python -m pytest -q -m cuda
	$(BIN)/python tools/benchmark.py --device cuda --parts peers ports

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and \
	    "The pinned versions need Python 3.15. Try: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --constraint constraints.txt --editable '.[mmdet,dev]'
	@# mmengine depends on opencv-python, which requires libGL. Without libGL, use the headless build.
	@$(BIN)/python -c 'import cv2' 2>/dev/null || { $(PIP) uninstall --quiet --yes opencv-python \
	    && $(PIP) install --quiet --force-reinstall --no-deps --constraint constraints.txt \
	        opencv-python-headless; }
	touch $@

$(MMCV_READY): pyproject.toml environment-mmcv.yml
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-mmcv --file environment-mmcv.yml
	.venv-mmcv/bin/python -m pip install --quiet --editable . hotcoco selenium
	touch $@

.venv/peer/.ready: $(READY)
	python3.14 -m venv .venv/peer
	.venv/peer/bin/python -m pip install --quiet ultrafast-pycocotools
	touch $@
