# DeepSeek-V3 on 128 large GPUs, in half as many stages.
defaults: grpo-deepseek-v3-32n8g.yaml
policy:
  megatron_cfg:
    pipeline_model_parallel_size: 8
    num_layers_in_first_pipeline_stage: 7
    num_layers_in_last_pipeline_stage: 6
logger:
  log_dir: logs/grpo-deepseek-v3-32n4g
cluster:
  gpus_per_node: 4
  segment_size: 16
