# Qwen3.8-Flash-Next's text model (qwen4_exp) on 128 GPUs, with vLLM on the same ones.
# Install flash-linear-attention for its recurrent layers.
defaults: parents/math.yaml
loss_fn:
  use_importance_sampling_correction: true
policy:
  model_name: Qwen/Qwen3.8-Flash-Next
  max_total_sequence_length: 8192
  logprob_chunk_size: 1024
  megatron_cfg:
    # The n-gram table, 51B of the 177B parameters, is split over the same ranks as the experts.
    expert_model_parallel_size: 128
    activation_checkpointing: true
    optimizer:
      lr: 1.0e-06
      min_lr: 1.0e-07
  generation:
    backend: vllm
    vllm_cfg:
      tensor_parallel_size: 8
      expert_parallel_size: 8
      gpu_memory_utilization: 0.7
logger:
  log_dir: logs/grpo-qwen4-flash-next-16n8g
cluster:
  num_nodes: 16
  gpus_per_node: 8
