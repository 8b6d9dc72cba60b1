MINIO := .venv/minio/bin/minio
ISOLATED := tests/support/isolated

.PHONY: test-cluster test-slurm

# Ray, online rounds, object storage, and a few faults.
test-cluster: $(READY) $(if $(shell command -v minio),,$(MINIO))
	$(ISOLATED) $(PYTEST) tests/chaos tests/cluster

test-slurm: $(READY)
	$(ISOLATED) .venv/bin/pytest tests/slurm

$(MINIO):
	@command -v micromamba > /dev/null || { echo "The S3 tests need minio or micromamba on the PATH."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --channel conda-forge minio-server
