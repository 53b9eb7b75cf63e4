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
    rewards:
      - {function: last_number, weight: 0.5}
      - {function: exact_match, weight: 0.5}  # with the tool it is nearly always right, but wordy
logger:
  log_dir: logs/grpo-granite-1b-a400m-calculator
