"""Training: `client` and `packing` run on the driver, the rest on each rank."""
