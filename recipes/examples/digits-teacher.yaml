# How the model in digits-teacher/ was made:
#   nemo-rl-moe train recipes/examples/digits-teacher.yaml
#   nemo-rl-moe export logs/digits-teacher/checkpoints recipes/examples/digits-teacher
defaults: quickstart-sft
sft:
  max_num_steps: 200
  val_period: 100
policy:
  model_name: random:llama
  hf_config_overrides: {hidden_size: 32, intermediate_size: 32, head_dim: 8}
  megatron_cfg:
    expert_model_parallel_size: 1
checkpointing:
  save_period: 200
logger:
  log_dir: logs/digits-teacher
cluster:
  gpus_per_node: 1
  in_process: true
