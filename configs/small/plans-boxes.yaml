# The box captioner that reads the points in its boxes, as docs/study.md trains it on floor plans.
model:
  class_path: densecap3d.training.BoxCaptionerModule
  init_args:
    points: 8192
    samples: 64
    features: {normal: false, height: false}
    network: {neighbors: 20, encoder_layers: 2}

schedule:
  optimizer: muon
  weight_decay: 0.3
  clip: 1.0
  validate_every: 100000
  mle:
    epochs: 28
    batch_size: 6
    lr: 3.0e-3
    final_lr: 1.0e-5
    hold: 0.3
    warmup_epochs: 0.5
  scst: {epochs: 0, batch_size: 2, lr: 4.0e-5}  # it costs distinctness: docs/study.md
