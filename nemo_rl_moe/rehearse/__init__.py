"""Train a shrunken copy of a recipe on the CPU, and compare its layouts with one rank."""
