"""Weight updates, from the policy's shards to an engine's ranks."""
