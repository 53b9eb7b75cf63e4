# Qwen3-235B-A22B on 128 GPUs.
defaults: parents/math.yaml
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 32
  max_num_steps: 500
  val_batch_size: 5
  max_val_samples: 16
loss_fn:
  use_importance_sampling_correction: true
  force_on_policy_ratio: true
policy:
  model_name: Qwen/Qwen3-235B-A22B
  max_total_sequence_length: 8192
  megatron_cfg:
    moe_grouped_gemm: true
    tensor_model_parallel_size: 2
    context_parallel_size: 2
    pipeline_model_parallel_size: 8
    expert_model_parallel_size: 16
    num_layers_in_first_pipeline_stage: 11
    num_layers_in_last_pipeline_stage: 11
    sequence_parallel: true
    activation_checkpointing: true
    optimizer:
      lr: 5.0e-07
      min_lr: 5.0e-08
      weight_decay: 0.0
    scheduler:
      lr_warmup_iters: 2
      lr_warmup_init: 5.0e-08
logger:
  log_dir: logs/grpo-qwen3-235b-16n8g
cluster:
  num_nodes: 16
  gpus_per_node: 8
