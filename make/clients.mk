.PHONY: clients test-clients

# Installs what tests/clients needs.
clients: $(READY) .venv/clients/.ready tests/clients/node_modules/.ready

# Unchanged agents in other libraries, against the gateway. Their pins win over Etude's.
test-clients: clients
	PYTHONPATH=$(CURDIR)/.venv/clients .venv/bin/pytest tests/clients

.venv/clients/.ready: tests/clients/requirements.txt | $(READY)
	rm -rf $(@D)
	$(call install,.venv) --no-deps --target $(@D) --requirement $<
	touch $@

# No lock file, which would name a registry. The AI SDK pins its own packages exactly.
tests/clients/node_modules/.ready: tests/clients/package.json
	@command -v npm > /dev/null || { echo "The AI SDK's test needs Node.js 20 or later, with npm."; exit 1; }
	cd tests/clients && npm install --no-package-lock --no-audit --no-fund --no-update-notifier --ignore-scripts
	touch $@
