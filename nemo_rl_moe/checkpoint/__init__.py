"""Tensors on disk, by Hugging Face name: base weights, checkpoints and exports. None of it needs Megatron."""
