# A pretrained MoE with a tool: Granite may call a calculator for two-digit sums. One CPU rank.
defaults: granite-lora.yaml
grpo:
  max_num_steps: 24
  max_rollout_turns: 3
policy:
  generation:
    max_new_tokens: 48
data:
  train:
    dataset_name: Arithmetic
    tools: [examples/calculator.py:calculate]
    env_name: last_number
logger:
  log_dir: logs/grpo-granite-1b-a400m-calculator
