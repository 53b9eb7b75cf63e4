# GLM-4.7-Flash on 32 GPUs, with vLLM on the same ones. Its 20 heads allow a TP of at most 4.
defaults: parents/math.yaml
loss_fn:
  use_importance_sampling_correction: true
policy:
  model_name: zai-org/GLM-4.7-Flash
  max_total_sequence_length: 4096
  logprob_chunk_size: 1024
  megatron_cfg:
    expert_model_parallel_size: 16
    activation_checkpointing: true
    optimizer:
      lr: 1.0e-06
      min_lr: 1.0e-07
  generation:
    backend: vllm
    vllm_cfg:
      tensor_parallel_size: 2
      gpu_memory_utilization: 0.6
logger:
  log_dir: logs/grpo-glm47-flash-4n8g
cluster:
  num_nodes: 4
  gpus_per_node: 8
