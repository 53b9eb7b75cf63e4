# DeepSeek-V3 on 256 GPUs. Its published FP8 weights are dequantised on load.
defaults: parents/math.yaml
grpo:
  max_num_steps: 500
  val_batch_size: 5
  max_val_samples: 16
loss_fn:
  use_importance_sampling_correction: true
  force_on_policy_ratio: true
policy:
  model_name: deepseek-ai/DeepSeek-V3
  max_total_sequence_length: 1536
  megatron_cfg:
    moe_grouped_gemm: true
    pipeline_model_parallel_size: 16
    expert_model_parallel_size: 16
    num_layers_in_first_pipeline_stage: 3
    num_layers_in_last_pipeline_stage: 2
    activation_checkpointing: true
    optimizer:
      lr: 5.0e-07
      min_lr: 5.0e-08
      weight_decay: 0.0
    scheduler:
      lr_warmup_iters: 2
      lr_warmup_init: 5.0e-08
logger:
  log_dir: logs/grpo-deepseek-v3-32n8g
cluster:
  num_nodes: 32
  gpus_per_node: 8
