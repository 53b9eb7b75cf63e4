"""Generation: `client` runs on the driver, the rest on each rank."""
