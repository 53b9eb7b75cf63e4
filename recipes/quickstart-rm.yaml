# A reward model on two CPU ranks: it learns to score the reversed digits above a wrong answer.
defaults: quickstart-dpo.yaml
dpo: null
rm:
  max_num_steps: 150
  max_num_epochs: 100
  val_period: 50
  val_at_start: true
logger:
  log_dir: logs/quickstart-rm
