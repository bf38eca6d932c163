# Log to Weights & Biases: lightning fit --config bica.yaml --config wandb.yaml
# This uploads settings, losses and scores. Captions and scans go only with --wandb.captions and --wandb.scenes.
wandb:
  enabled: true
