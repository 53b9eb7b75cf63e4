"""Megatron-Core, with our attention, norm, router and adapters plugged in."""
