PYTHON ?= python3
READY := .venv/.ready
TRL_VERSIONS := 1.13.0 1.20.0
TRL_PYTHONS := $(TRL_VERSIONS:%=benchmarks/.envs/trl-%/bin/python)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DO_NOT_TRACK := 1

.PHONY: run test lint bench env constraints

run: $(READY)
	.venv/bin/dvc repro

test: $(READY)
	.venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
	.venv/bin/pymarkdown scan README.md docs

bench: $(READY) $(TRL_PYTHONS:%=%.ready)
	.venv/bin/python benchmarks/against_trl.py $(TRL_PYTHONS)

env: $(READY)

# Pins what is installed in .venv, without build labels such as torch's "+cpu".
constraints:
	.venv/bin/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(READY): pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# TRL imports requests without declaring it.
benchmarks/.envs/trl-%/bin/python.ready: constraints.txt
	$(PYTHON) -m venv benchmarks/.envs/trl-$*
	$(@:.ready=) -m pip install --quiet --constraint constraints.txt trl==$* peft requests
	touch $@
