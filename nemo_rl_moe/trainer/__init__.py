"""The driver's side of a run: launch, the loop, checkpoints and evaluation."""
