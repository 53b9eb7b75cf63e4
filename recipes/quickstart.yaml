# GRPO on two CPU ranks: a random 2-layer Qwen3-MoE learns to reverse three digits. No download.
defaults: base.yaml
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 16
  max_num_steps: 250
  max_num_epochs: 100
  use_leave_one_out_baseline: false
  val_period: 50
  val_at_end: true
loss_fn:
  reference_policy_kl_penalty: 0.0
policy:
  model_name: random:qwen3_moe
  precision: float32
  max_total_sequence_length: 512
  megatron_cfg:
    expert_model_parallel_size: 2
    optimizer:
      lr: 1.0e-3
  generation:
    max_new_tokens: 3
data:
  train:
    dataset_name: DigitReversal
    split_validation_size: 0.1
  default:
    env_name: position_match
logger:
  log_dir: logs/quickstart
cluster:
  device: cpu
  gpus_per_node: 2
