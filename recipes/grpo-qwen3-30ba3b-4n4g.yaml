# Qwen3-30B-A3B on 16 GPUs, with the experts spread over all of them.
defaults: parents/math.yaml
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 32
loss_fn:
  force_on_policy_ratio: true
policy:
  model_name: Qwen/Qwen3-30B-A3B
  train_global_batch_size: 2048
  max_total_sequence_length: 4096
  megatron_cfg:
    moe_grouped_gemm: true
    expert_model_parallel_size: 16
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
  log_dir: logs/grpo-qwen3-30ba3b-4n4g
cluster:
  num_nodes: 4
  gpus_per_node: 4
  segment_size: 4
