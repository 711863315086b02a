PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, every process that a test starts would compile the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint

demo: .venv/installed
	$(BIN)/coatformer demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -e ".[all]"
	@# mmengine's opencv-python needs libGL, which slim machines lack. The headless build does not.
	$(BIN)/python -c "import cv2" || $(BIN)/pip install --no-deps opencv-python-headless
	touch $@

# timm's own tests come only in its source distribution.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --no-compile -e ".[all,dev]"
	$(BIN)/pip download --no-deps --no-binary timm --dest .venv/timm-source $$($(BIN)/pip freeze | grep '^timm==')
	cd .venv/timm-source && for archive in *.tar.gz; do tar xzf $$archive; done
	touch $@
