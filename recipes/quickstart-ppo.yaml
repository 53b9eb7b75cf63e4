# PPO on a CPU: a random 2-layer Qwen3-MoE learns to reverse three digits, with a critic of the same
# shape. Each prompt is sampled once, as the critic takes the place of a group. No download.
defaults: quickstart.yaml
grpo: null
ppo:
  num_prompts_per_step: 256
  num_generations_per_prompt: 1
  max_num_steps: 100
  ppo_epochs: 2
  policy_training_start_step: 5
  val_period: 25
  val_at_start: false
  val_at_end: true
loss_fn:
  entropy_coeff: 0.03  # without it, the model settles on a few wrong digits
policy:
  train_global_batch_size: ${div:${ppo.num_prompts_per_step}, 2}
  megatron_cfg:
    expert_model_parallel_size: 1
value:
  model_name: ${policy.model_name}
  megatron_cfg:
    optimizer:
      lr: 1.0e-3
logger:
  log_dir: logs/quickstart-ppo
cluster:
  gpus_per_node: 1
