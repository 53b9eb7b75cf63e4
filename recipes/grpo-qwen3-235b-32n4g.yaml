# Qwen3-235B-A22B on 128 large GPUs.
defaults: grpo-qwen3-235b-16n4g.yaml
logger:
  log_dir: logs/grpo-qwen3-235b-32n4g
cluster:
  num_nodes: 32
