# Distillation on two CPU ranks: the quickstart's random Qwen3-MoE learns to reverse three digits from
# a small Llama that can. The reward only measures that. No download.
defaults: base.yaml
distillation:
  num_prompts_per_step: 128
  topk_logits_k: 8
  max_num_steps: 100
  max_num_epochs: 100
  val_period: 25
loss_fn:
  kl_type: mixed
policy:
  model_name: random:qwen3_moe
  precision: float32
  max_total_sequence_length: 512
  megatron_cfg:
    expert_model_parallel_size: 2
    optimizer:
      lr: 3.0e-3
  generation:
    max_new_tokens: 3
teacher:
  model_name: examples/digits-teacher
data:
  train:
    dataset_name: DigitReversal
    split_validation_size: 0.1
  default:
    env_name: position_match
logger:
  log_dir: logs/quickstart-distillation
cluster:
  device: cpu
  gpus_per_node: 2
