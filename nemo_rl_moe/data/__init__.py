"""Prompts: rows from files or the hub, through the chat template, in a seeded order."""
