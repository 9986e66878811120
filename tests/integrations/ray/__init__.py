"""Ray Train on a local cluster. `make integration-ray` runs these."""
