# A pretrained model as an agent: SmolLM2 learns to answer questions with SQL. One CPU rank.
defaults: base.yaml
grpo:
  num_prompts_per_step: 6
  num_generations_per_prompt: 6
  max_num_steps: 20
  val_period: 0
loss_fn:
  reference_policy_kl_penalty: 0.0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_total_sequence_length: 256
  megatron_cfg:
    optimizer:
      lr: 1.0e-5
  generation:
    max_new_tokens: 20
    val_temperature: 0.0
data:
  train:
    data_path: examples/staff_questions.csv
    split_validation_size: 0.3
    agent: examples/sql_agent.py:answer
    num_workers: 1
checkpointing:
  enabled: true
  save_period: 20
logger:
  log_dir: logs/grpo-smollm2-sql-agent
cluster:
  device: cpu
