"""What a recipe would do, worked out before anything is built."""
