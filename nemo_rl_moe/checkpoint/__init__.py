"""Base weights, checkpoints and exports on disk, by Hugging Face name, without Megatron."""
