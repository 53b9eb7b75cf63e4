# A parent for your own data: LoRA on Granite's attention, on one CPU rank. It adds nothing to a prompt.
defaults: base.yaml
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 100
loss_fn:
  reference_policy_kl_penalty: 0.0
policy:
  model_name: ibm-granite/granite-3.1-1b-a400m-instruct
  precision: float32  # most CPUs multiply bfloat16 far more slowly
  max_total_sequence_length: 640
  logprob_chunk_size: 256
  sequence_packing:
    train_mb_tokens: 640
  megatron_cfg:
    moe_router_dtype: fp32
    peft:
      enabled: true
      target_modules: [linear_qkv, linear_proj]
    optimizer:
      lr: 5.0e-5
  generation:
    max_new_tokens: 256
    mcore_generation_config:
      buffer_size_gb: 1.5
      max_tokens: 1024
checkpointing:
  enabled: true
logger:
  log_dir: logs/granite-lora
cluster:
  device: cpu
