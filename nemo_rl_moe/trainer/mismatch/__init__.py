"""`diagnose --mismatch`: why the engine's log-probabilities differ from the trainer's."""
