"""The OpenAI-compatible endpoint: its HTTP server, and the forms of its requests and replies."""
