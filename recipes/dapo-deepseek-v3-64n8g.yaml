# DAPO for DeepSeek-V3 on 512 GPUs, on DAPO-Math-17k, whose prompts ask for a last line `Answer: ...`.
defaults: parents/math.yaml
grpo:
  num_prompts_per_step: 256
  max_num_steps: 10
  use_leave_one_out_baseline: false
  val_period: 5
  val_batch_size: 256
  use_dynamic_sampling: true
  batch_multiplier: 3
  dynamic_sampling_max_gen_batches: 10
  reward_scaling:
    enabled: true
    target_min: -1.0
  reward_shaping:
    enabled: true
    max_response_length: 1024
    overlong_buffer_length: 512
loss_fn:
  reference_policy_kl_penalty: 0.0
  ratio_clip_max: 0.28
  ratio_clip_c: 10.0
policy:
  model_name: deepseek-ai/DeepSeek-V3
  max_total_sequence_length: 1536
  hf_config_overrides:
    max_position_embeddings: 1536
  megatron_cfg:
    moe_grouped_gemm: true
    tensor_model_parallel_size: 8
    context_parallel_size: 4
    pipeline_model_parallel_size: 8
    expert_model_parallel_size: 32
    num_layers_in_first_pipeline_stage: 7
    num_layers_in_last_pipeline_stage: 6
    sequence_parallel: true
    activation_checkpointing: true
    empty_unused_memory_level: 2
    optimizer:
      lr: 5.0e-07
      min_lr: 5.0e-08
    scheduler:
      lr_warmup_init: 5.0e-08
  generation:
    max_new_tokens: 1536
data:
  max_input_seq_length: 512
  train:
    dataset_name: DAPOMath17K
    split_validation_size: 0.0
  validation:
    dataset_name: DAPOMathAIME2024
  default:
    prompt_file: null
env:
  math:
    num_workers: 64
    math_verify_impl: dapo_math_verify
checkpointing:
  keep_top_k: 100
logger:
  log_dir: logs/dapo-deepseek-v3-64n8g
cluster:
  num_nodes: 64
  gpus_per_node: 8
