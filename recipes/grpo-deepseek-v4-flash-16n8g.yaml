# DeepSeek-V4-Flash on 128 GPUs, with vLLM on the same ones. Its published FP8 and FP4 weights are
# dequantised on load. Its 8 groups of attention's output allow a TP of at most 8.
# The model has no chat template: see "A model without a chat template" in docs/families.md.
defaults: parents/math.yaml
policy:
  model_name: deepseek-ai/DeepSeek-V4-Flash
  max_total_sequence_length: 4096
  logprob_chunk_size: 1024
  megatron_cfg:
    pipeline_model_parallel_size: 4
    num_layers_in_last_pipeline_stage: 10
    expert_model_parallel_size: 32
    activation_checkpointing: true
    optimizer:
      lr: 5.0e-07
      min_lr: 5.0e-08
  generation:
    backend: vllm
    vllm_cfg:
      tensor_parallel_size: 8
      expert_parallel_size: 32
      gpu_memory_utilization: 0.5
logger:
  log_dir: logs/grpo-deepseek-v4-flash-16n8g
cluster:
  num_nodes: 16
  gpus_per_node: 8
