# A random model is trained through an agent that uses the `openai` client. Each prompt has a secret
# digit, which only the agent's tool knows. The model learns to call it, and to repeat its result.
defaults: quickstart.yaml
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 70
  val_period: 35
  val_at_start: true
loss_fn:
  entropy_coeff: 0.1  # without it, the model settles on one digit
policy:
  hf_config_overrides:
    initializer_range: 0.1
  tokenizer:
    response_template: examples/equals_calls.json
  megatron_cfg:
    expert_model_parallel_size: 1
    optimizer:
      lr: 2.0e-3
  generation:
    max_new_tokens: 1
data:
  train:
    agent: examples/look_up_agent.py:play
    num_workers: 1
  default:
    env_name: null
logger:
  log_dir: logs/quickstart-agent
cluster:
  gpus_per_node: 1
  in_process: true
