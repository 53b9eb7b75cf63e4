"""A resolved run: its model, its layout and its backend values."""
