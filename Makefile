# Each target first installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Where `make caffe` puts BVLC Caffe, and where the tests look for it.
RECAFFE_ORACLE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/recaffe-ci/oracle

.PHONY: caffe pytorch demo test lint benchmark opencl-spills opencl-profiles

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

# For GPUs that we lack. The first needs ocloc, from Debian's intel-opencl-icd.
opencl-spills: $(VENV)/.with-test
	$(BIN)/python -m tests.backends.opencl.under_ocloc $(ARGS)

opencl-profiles: $(VENV)/.with-test
	$(BIN)/python -m tests.backends.opencl.on_profiles $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
