# A pretrained MoE learns on a laptop: LoRA on Granite, two-digit sums, and only the bare number counts.
defaults: grpo-granite-1b-a400m-gsm8k.yaml
grpo:
  num_prompts_per_step: 8
  max_num_steps: 24
  val_period: 8
  val_at_start: true
  max_val_samples: 200
policy:
  max_total_sequence_length: 64
  megatron_cfg:
    optimizer:
      lr: 1.0e-4
  generation:
    max_new_tokens: 6
    val_temperature: 0
data:
  train:
    dataset_name: Arithmetic
    split_validation_size: 0.05
  default:
    prompt_file: null
    system_prompt_file: prompts/number-only.txt
    env_name: exact_match
logger:
  log_dir: logs/grpo-granite-1b-a400m-arithmetic
