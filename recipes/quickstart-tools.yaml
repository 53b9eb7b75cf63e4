# A random model learns to use a tool. Each key of three digits has a secret digit, which only the
# tool knows: `123=` calls it for the key 123. Validation asks for keys that training never saw.
defaults: quickstart.yaml
grpo:
  max_num_steps: 350
  max_rollout_turns: 2
  val_at_start: true
loss_fn:
  entropy_coeff: 0.1  # without it, the model settles on a wrong call
policy:
  hf_config_overrides:
    initializer_range: 0.05
  tokenizer:
    response_template: examples/digit_calls.json
  megatron_cfg:
    expert_model_parallel_size: 1
  generation:
    max_new_tokens: 4
data:
  train:
    tools: [examples/secrets_tool.py:look_up]
    num_workers: 1
  default:
    env_name: null
    rewards:
      - {function: examples/secrets_tool.py:right_call, weight: 0.4, num_workers: 1}
      - {function: examples/secrets_tool.py:uses_result, weight: 0.2, num_workers: 1}
      - {function: examples/secrets_tool.py:right_secret, weight: 0.4, num_workers: 1}
logger:
  log_dir: logs/quickstart-tools
cluster:
  gpus_per_node: 1
