# DPO on a pretrained MoE, on a laptop: LoRA on Granite, which is to prefer a bare sum to a sentence.
defaults: granite-lora.yaml
grpo: null
loss_fn: null
dpo:
  max_num_steps: 10
  reference_policy_kl_penalty: 0.1
  val_period: 10
  val_batches: 2
policy:
  max_total_sequence_length: 64
  train_global_batch_size: 4
  generation: null
data:
  train:
    dataset_name: Arithmetic
    split_validation_size: 0.05
    system_prompt_file: prompts/number-only.txt
logger:
  log_dir: logs/dpo-granite-1b-a400m-arithmetic
