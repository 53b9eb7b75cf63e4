# What the large recipes share: GRPO on OpenMathInstruct-2 in bfloat16.
defaults: ../base.yaml
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16
  val_period: 10
loss_fn:
  reference_policy_kl_penalty: 0.01
policy:
  train_global_batch_size: 512
  train_micro_batch_size: 1
  megatron_cfg:
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: false
    empty_unused_memory_level: 1
    optimizer:
      weight_decay: 0.01
    scheduler:
      lr_warmup_iters: 13
    distributed_data_parallel_config:
      overlap_grad_reduce: true
data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 0.05
  default:
    prompt_file: prompts/boxed.txt
checkpointing:
  enabled: true
  keep_top_k: 3
  metric_name: val:accuracy
  higher_is_better: true
