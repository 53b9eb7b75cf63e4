# Qwen3-30B-A3B on 32 GPUs with sequences of 40,960 tokens.
defaults: parents/math.yaml
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 32
policy:
  model_name: Qwen/Qwen3-30B-A3B
  max_total_sequence_length: 40960
  megatron_cfg:
    moe_grouped_gemm: true
    tensor_model_parallel_size: 4
    context_parallel_size: 8
    expert_model_parallel_size: 8
    sequence_parallel: true
    activation_checkpointing: true
    optimizer:
      lr: 3.0e-07
      min_lr: 3.0e-08
    scheduler:
      lr_warmup_iters: 50
      lr_warmup_init: 3.0e-08
    env_vars:
      PYTORCH_CUDA_ALLOC_CONF: expandable_segments:False
checkpointing:
  enabled: false
logger:
  log_dir: logs/grpo-qwen3-30ba3b-4n8g-40K
cluster:
  num_nodes: 4
  gpus_per_node: 8
