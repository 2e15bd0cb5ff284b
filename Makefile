PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# pip follows your settings for mirrors. `make PIP='uv pip'` installs faster.
PIP ?= $(BIN)/python -m pip

.PHONY: setup demo test test-slurm vsa-wheels lint bench gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) install --editable '.[dev]' --constraint constraints.txt
	touch $@

demo: $(READY)
	$(BIN)/python train.py attn=additive

test: $(READY)
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile

# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(READY)
	tests/slurm/with-cluster $(BIN)/pytest -m slurm tests/slurm

# `make test` checks the vsa adapter against their source. Nothing is installed.
vsa-wheels: $(READY)
	for release in vsa==0.0.4 fastvideo-kernel==0.2.6 fastvideo-kernel==0.3.5; do \
		$(BIN)/python -m pip download --quiet --no-deps --only-binary=:all: --python-version=3.12 \
			--platform=manylinux_2_34_x86_64 --platform=manylinux2014_x86_64 --dest=build/vsa $$release || exit; \
	done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check
