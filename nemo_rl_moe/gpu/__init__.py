"""Fused GPU kernels, and the check that each passes before it is used."""
