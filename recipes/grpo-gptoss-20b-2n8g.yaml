# GPT-OSS-20B on 16 GPUs, with vLLM on the same ones. Its MXFP4 experts train in bfloat16.
defaults: parents/math.yaml
loss_fn:
  use_importance_sampling_correction: true
policy:
  model_name: openai/gpt-oss-20b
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
      tensor_parallel_size: 2
      gpu_memory_utilization: 0.6
logger:
  log_dir: logs/grpo-gptoss-20b-2n8g
cluster:
  num_nodes: 2
  gpus_per_node: 8
