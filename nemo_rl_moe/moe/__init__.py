"""The MoE layer's own modules, which plug into Megatron's."""
