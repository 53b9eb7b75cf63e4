# Qwen3.5-35B-A3B as an agent with a calculator: 16 GPUs train while vLLM samples on 16 others.
# To train your own agent, name it in data.train.agent.
defaults: grpo-qwen3.5-35ba3b-4n8g.yaml
grpo:
  max_rollout_turns: 16
  async_grpo:
    enabled: true
    max_trajectory_age_steps: 1
    in_flight_weight_updates: true
policy:
  max_total_sequence_length: 16384
  router_replay:
    enabled: true
  generation:
    max_new_tokens: 8192
    vllm_cfg:
      gpu_memory_utilization: 0.8
      enable_prefix_caching: true
    colocated:
      enabled: false
      resources:
        num_nodes: 2
        gpus_per_node: 8
data:
  train:
    agent: examples/calculator_agent.py:solve
    env_name: math
    num_workers: 8
  default:
    prompt_file: null
logger:
  log_dir: logs/grpo-qwen3.5-35ba3b-4n8g-agent
