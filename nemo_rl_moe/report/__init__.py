"""Read runs' log folders, and build a self-contained HTML page that compares them."""
