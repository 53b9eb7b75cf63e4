"""Rollouts on the driver: the engine interface, scoring, and each step's groups."""
