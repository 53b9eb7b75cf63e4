# OLMoE-1B-7B on one node, with vLLM on the same GPUs.
defaults: parents/math.yaml
loss_fn:
  use_importance_sampling_correction: true
policy:
  model_name: allenai/OLMoE-1B-7B-0125-Instruct
  max_total_sequence_length: 4096
  logprob_chunk_size: 1024
  megatron_cfg:
    expert_model_parallel_size: 8
    optimizer:
      lr: 1.0e-06
      min_lr: 1.0e-07
  generation:
    backend: vllm
    vllm_cfg:
      tensor_parallel_size: 1
      gpu_memory_utilization: 0.6
logger:
  log_dir: logs/grpo-olmoe-1b-7b-1n8g
cluster:
  num_nodes: 1
  gpus_per_node: 8
