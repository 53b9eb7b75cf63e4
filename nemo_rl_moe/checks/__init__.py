"""`check` and `explain`: every finding on a recipe, before anything is built."""
