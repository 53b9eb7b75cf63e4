"""Every recipe key, with its type and one mark from `marks` that says what becomes of it."""
