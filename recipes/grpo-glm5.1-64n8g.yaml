# GLM-5.1 on 512 GPUs, with vLLM on the same ones. GLM-5 and 5.2 take the same layout.
defaults: parents/math.yaml
policy:
  model_name: zai-org/GLM-5.1
  max_total_sequence_length: 8192
  logprob_chunk_size: 1024
  megatron_cfg:
    tensor_model_parallel_size: 4
    sequence_parallel: true
    pipeline_model_parallel_size: 8
    num_layers_in_first_pipeline_stage: 9
    num_layers_in_last_pipeline_stage: 9
    expert_model_parallel_size: 64
    activation_checkpointing: true
    optimizer:
      lr: 5.0e-07
      min_lr: 5.0e-08
      weight_decay: 0.0
  generation:
    backend: vllm
    vllm_cfg:
      # Every TP rank caches the whole latent, so attention is data-parallel over 8 nodes.
      tensor_parallel_size: 8
      expert_parallel_size: 64
      gpu_memory_utilization: 0.6
logger:
  log_dir: logs/grpo-glm5.1-64n8g
cluster:
  num_nodes: 64
  gpus_per_node: 8
