# Log to Weights & Biases: lightning fit --config bica.yaml --config wandb.yaml
# This uploads settings, losses, scores, captions and two validation scans (none with --wandb.scenes 0).
wandb:
  enabled: true
