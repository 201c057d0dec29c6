PYTHON ?= python3
# `VENV=` uses PYTHON as it is and installs nothing, as on a hosted GPU machine that has its own torch.
VENV ?= .venv
DATA ?= $(wildcard ../shared/data/nwpu-640)

ifeq ($(VENV),)
RUN := $(PYTHON)
else
RUN := $(VENV)/bin/python
# Named after the Python version, so that another PYTHON rebuilds the environment.
CREATED := $(VENV)/.python-$(shell $(PYTHON) -c "import platform; print(platform.python_version())")
INSTALLED := $(VENV)/.installed
PEER_INSTALLED := $(VENV)/peer/.installed
WITH_PEER := PYTHONPATH=$(VENV)/peer
endif

.PHONY: demo test lint test-slow test-cluster test-gpu bench

demo: $(INSTALLED)
	$(RUN) -m rsablate.train -m attention=se,ca,cbam,smca

test: lint
	OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(dir $(shell $(RUN) -c "import sys; print(sys.executable)"))lint-imports

test-slow: $(INSTALLED)
	$(RUN) -m pytest -q -m slow

test-cluster: $(INSTALLED)
	$(if $(VENV),$(RUN) -m pip install -q -e ".[ray,slurm]")
	$(RUN) -m pytest -q -m cluster

test-gpu: $(INSTALLED) $(PEER_INSTALLED)
	$(RUN) -m pytest -q -m gpu tests/gpu $(ARGS)
	rm -rf benchmarks/results/*/cuda/quick
	$(WITH_PEER) $(RUN) -m benchmarks.compare $(DATA) --parts quick

bench: $(INSTALLED) $(PEER_INSTALLED)
	$(WITH_PEER) $(RUN) -m benchmarks.compare $(DATA) $(ARGS)

ifneq ($(VENV),)
$(CREATED):
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

$(INSTALLED): pyproject.toml $(CREATED)
	$(RUN) -m pip install -q -e ".[dev]"
	touch $@

# The peer gets a directory of its own, without its OpenCV, which would replace the headless one.
$(PEER_INSTALLED): $(INSTALLED)
	$(RUN) -m pip install -q --upgrade --no-deps --target $(VENV)/peer ultralytics ultralytics-thop
	$(RUN) -m pip install -q polars nvidia-ml-py
	touch $@
endif
