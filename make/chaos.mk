FAULTS ?= 100
SEED ?= 0

.PHONY: chaos

# Without these variables tests/chaos is its short form, which `make test-cluster` runs.
chaos: $(READY) env-verl
	ETUDE_CHAOS_FAULTS=$(FAULTS) ETUDE_CHAOS_SEED=$(SEED) tests/support/isolated \
		.venv/bin/pytest --numprocesses 2 --dist worksteal -rP --show-capture=stdout tests/chaos
