# LoRA on Qwen3-30B-A3B's attention, on one node. The base weights are the KL reference.
defaults: grpo-qwen3-30ba3b-4n8g.yaml
grpo:
  num_prompts_per_step: 16
policy:
  train_global_batch_size: 512
  logprob_chunk_size: 1024
  megatron_cfg:
    activation_checkpointing: true
    peft:
      enabled: true
      target_modules:
      - linear_qkv
      - linear_proj
      dim: 32
      alpha: 32
    optimizer:
      lr: 1.0e-05
    scheduler:
      lr_warmup_iters: 10
checkpointing:
  enabled: true
logger:
  log_dir: logs/grpo-qwen3-30ba3b-1n8g-lora
cluster:
  num_nodes: 1
