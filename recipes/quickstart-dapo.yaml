# The quickstart with DAPO: a higher upper clip, the dual clip, dynamic sampling and the overlong penalty.
defaults: quickstart.yaml
grpo:
  max_num_steps: 200  # much later, nearly every group is all right and none is left to learn from
  use_dynamic_sampling: true
  batch_multiplier: 1.5
  dynamic_sampling_max_gen_batches: 40
  reward_shaping:
    enabled: true
    max_response_length: 4
    overlong_buffer_length: 1
    overlong_buffer_penalty: 0.1
loss_fn:
  ratio_clip_max: 0.28
  ratio_clip_c: 10.0
policy:
  generation:
    max_new_tokens: 4
logger:
  log_dir: logs/quickstart-dapo
