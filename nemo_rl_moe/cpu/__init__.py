"""What runs Megatron on a CPU: the adapter, and our C kernels."""
