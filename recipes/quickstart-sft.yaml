# Supervised training on two CPU ranks: the quickstart's model is shown the reversed digits.
defaults: base.yaml
sft:
  max_num_steps: 100
  max_num_epochs: 100
  val_period: 25
policy:
  model_name: random:qwen3_moe
  precision: float32
  max_total_sequence_length: 512
  train_global_batch_size: 64
  megatron_cfg:
    expert_model_parallel_size: 2
    optimizer:
      lr: 3.0e-3
data:
  train:
    dataset_name: DigitReversal
    split_validation_size: 0.1
checkpointing:
  enabled: true
  save_period: 100
logger:
  log_dir: logs/quickstart-sft
cluster:
  device: cpu
  gpus_per_node: 2
