# DPO on two CPU ranks: the quickstart's model learns to prefer the reversed digits to a wrong answer.
defaults: base.yaml
dpo:
  max_num_steps: 150
  max_num_epochs: 100
  reference_policy_kl_penalty: 0.5
  val_period: 50
  val_batches: -1
policy:
  model_name: random:qwen3_moe
  precision: float32
  max_total_sequence_length: 512
  train_global_batch_size: 64
  megatron_cfg:
    expert_model_parallel_size: 2
    optimizer:
      lr: 2.0e-3
data:
  train:
    dataset_name: DigitReversal
    split_validation_size: 0.1
checkpointing:
  enabled: true
  save_period: 150
logger:
  log_dir: logs/quickstart-dpo
cluster:
  device: cpu
  gpus_per_node: 2
