"""Train a shrunken copy of a recipe, and compare its layouts with one CPU rank."""
