"""Load the user's functions and classes, and call them in processes that can be killed."""
