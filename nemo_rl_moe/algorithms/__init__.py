"""GRPO and DAPO as pure functions. docs/algorithms.md has the formulas."""
