"""Every recipe key, with its type and what becomes of it. Each field carries one mark from `marks`."""
