# The parent of every shipped recipe. It states no kernel switch, such as moe_grouped_gemm:
# those come from the model's family unless a recipe asks. docs/keys.md has the defaults of absent keys.
policy:
  model_name: ???
  precision: bfloat16
  max_grad_norm: 1.0
  megatron_cfg:
    expert_tensor_parallel_size: 1
    freeze_moe_router: true
    moe_router_dtype: fp64
    optimizer:
      lr: ???
      use_distributed_optimizer: true
  generation:
    backend: megatron
