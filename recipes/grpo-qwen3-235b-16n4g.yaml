# Qwen3-235B-A22B on 64 large GPUs, in half as many stages.
defaults: grpo-qwen3-235b-16n8g.yaml
policy:
  megatron_cfg:
    pipeline_model_parallel_size: 4
    num_layers_in_first_pipeline_stage: 23
    num_layers_in_last_pipeline_stage: 23
logger:
  log_dir: logs/grpo-qwen3-235b-16n4g
cluster:
  gpus_per_node: 4
  segment_size: 16
