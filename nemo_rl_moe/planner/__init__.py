"""Whether a recipe fits its devices, and which layout would. docs/memory.md has the formulas."""
