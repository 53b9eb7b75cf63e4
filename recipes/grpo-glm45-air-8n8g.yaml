# GLM-4.5-Air on 64 GPUs, with vLLM on the same ones: a replica on each node.
defaults: parents/math.yaml
loss_fn:
  use_importance_sampling_correction: true
policy:
  model_name: zai-org/GLM-4.5-Air
  max_total_sequence_length: 4096
  logprob_chunk_size: 1024
  megatron_cfg:
    expert_model_parallel_size: 16
    pipeline_model_parallel_size: 2
    activation_checkpointing: true
    optimizer:
      lr: 1.0e-06
      min_lr: 1.0e-07
  generation:
    backend: vllm
    vllm_cfg:
      tensor_parallel_size: 8
      gpu_memory_utilization: 0.6
logger:
  log_dir: logs/grpo-glm45-air-8n8g
cluster:
  num_nodes: 8
  gpus_per_node: 8
