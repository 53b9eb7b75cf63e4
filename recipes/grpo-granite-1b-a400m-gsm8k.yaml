# A pretrained MoE on real data: LoRA on Granite's attention, GSM8K, one CPU rank.
defaults: granite-lora.yaml
data:
  train:
    dataset_name: gsm8k
  default:
    prompt_file: prompts/brief.txt
logger:
  log_dir: logs/grpo-granite-1b-a400m-gsm8k
