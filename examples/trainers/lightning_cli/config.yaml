seed_everything: 0
trainer:
  max_epochs: 10
  enable_progress_bar: false
