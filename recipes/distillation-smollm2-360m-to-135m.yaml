# Real weights on a CPU, in four minutes: SmolLM2-135M learns from SmolLM2-360M to answer a sum with
# the number alone. It downloads 1 GB, and needs 5 GiB of memory.
defaults: base.yaml
distillation:
  num_prompts_per_step: 16
  max_num_steps: 12
  val_at_start: true
  val_at_end: true
  max_val_samples: 64
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32
  max_total_sequence_length: 64
  megatron_cfg:
    optimizer:
      lr: 5.0e-5
  generation:
    max_new_tokens: 16
    val_temperature: 0
teacher:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train:
    dataset_name: Arithmetic
    split_validation_size: 0.05
  default:
    system_prompt_file: prompts/number-only.txt
    env_name: last_number
logger:
  log_dir: logs/distillation-smollm2-360m-to-135m
cluster:
  device: cpu
