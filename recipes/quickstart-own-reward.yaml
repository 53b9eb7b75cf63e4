# The quickstart on a CSV file, with two reward functions of your own: sort three digits, briefly.
defaults: quickstart.yaml
grpo:
  max_num_steps: 150
policy:
  megatron_cfg:
    expert_model_parallel_size: 1
  generation:
    max_new_tokens: 5
data:
  train:
    dataset_name: ResponseDataset
    data_path: examples/digits.csv
    input_key: question
  default:
    env_name: null
    rewards:
      - function: examples/my_rewards.py:in_order
        weight: 0.9
      - function: examples/my_rewards.py:right_length
        weight: 0.1
logger:
  log_dir: logs/quickstart-own-reward
cluster:
  gpus_per_node: 1
