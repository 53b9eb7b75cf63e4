"""The size of the tiles in which sparse attention works, for the ranks and for `plan`."""

MOST_QUERIES = 1024  # of one sequence. More would waste work on the keys in their future


def tile_elements(device_type: str) -> int:
    """The most scores and gathered values in one tile. A CPU is faster with fewer."""
    return 2**22 if device_type == "cpu" else 2**26
