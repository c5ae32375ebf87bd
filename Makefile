# Each target first installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Where `make caffe` puts BVLC Caffe, and where the tests look for it.
RECAFFE_ORACLE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/recaffe-ci/oracle

.PHONY: imports caffe pytorch demo test lint benchmark opencl-spills opencl-profiles
.PHONY: wheel test-lowest check-wheels test-arm test-windows

demo: $(VENV)/.base
	$(BIN)/recaffe demo $(ARGS)

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# The two references that tests compare with, and skip without.
pytorch: $(VENV)/.with-pytorch

caffe:
	bash tools/install_caffe.sh "$(RECAFFE_ORACLE)"

# mypy reads the types of the optional packages too.
lint: $(VENV)/.with-lint $(VENV)/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make benchmark ARGS="infer,infer-bf16 --nets resnet50"
benchmark: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Importing: ONNX's own tests, each family of nets, and timm's ResNets. It needs `make caffe`.
imports: $(VENV)/.with-test $(VENV)/.with-bench
	$(BIN)/python -m pip install --quiet --disable-pip-version-check timm torchvision==0.28.0
	$(BIN)/python -m tests.convert.conformance
	$(BIN)/python -m tests.convert.sweep
	$(BIN)/python -m benchmarks.importing

# For GPUs that we lack. The first needs ocloc, from Debian's intel-opencl-icd.
opencl-spills: $(VENV)/.with-test
	$(BIN)/python -m tests.backends.opencl.under_ocloc $(ARGS)

opencl-profiles: $(VENV)/.with-test
	$(BIN)/python -m tests.backends.opencl.on_profiles $(ARGS)

# The tests that need only recaffe's own dependencies. Name others with TESTS=.
TESTS ?= @tests/portable.txt
PORTABLE = -m pytest --device cpu $(TESTS) $(ARGS)
WHEEL = build/wheel/recaffe-*.whl

wheel: $(VENV)/.base
	rm -rf build/wheel
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir build/wheel .

# Every dependency at its lower bound. Those releases have wheels for Python 3.10 and 3.11.
test-lowest: TESTS = @tests/lowest.txt
test-lowest: $(VENV)/.with-test wheel
	$(PYTHON) -m venv --clear --without-pip build/lowest
	$(BIN)/python tools/lowest_versions.py $(WHEEL) >build/lowest/constraints.txt
	$(BIN)/python -m pip --python build/lowest install --quiet --no-compile --only-binary :all: \
		--disable-pip-version-check --constraint build/lowest/constraints.txt \
		"$$(echo $(WHEEL))[plot]" pytest
	build/lowest/bin/python $(PORTABLE)

# ARGS names extras to include.
check-wheels: $(VENV)/.with-platforms
	$(BIN)/python tools/check_wheels.py $(ARGS)

# These two need micromamba, and Debian's qemu-user or its wine and wine64.
test-arm test-windows: export PATH := $(abspath $(BIN)):$(PATH)
CORES ?= cortex-a72 neoverse-v1
# Training a detector to a score is too slow under qemu.
ON_QEMU = --ignore=tests/layers/forks/test_training.py -p tests.support.host_compiler

test-arm: $(VENV)/.with-platforms wheel
	tools/install_arm.sh build/arm $(WHEEL) pytest
	set -e; for core in $(CORES); do \
		build/arm/$$core -m recaffe demo --iterations 5; \
		build/arm/$$core $(PORTABLE) $(ON_QEMU) --host-python=$(BIN)/python; \
	done

# Wine 8 does not deliver Ctrl-Break, and the lmdb package cannot open its 1.0 format there.
BEYOND_WINE = -k "not CTRL_BREAK and not lmdb1"

test-windows: $(VENV)/.with-platforms wheel
	tools/install_windows.sh build/windows $(WHEEL) pytest
	build/windows/python $(PORTABLE) $(BEYOND_WINE)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
