"""The driver's side of generation, and the CPU's shorter way through a layer."""
