model:
  class_path: densecap3d.training.BoxCaptionerModule
  init_args:
    points: 8192
    samples: 64
    features: {normal: false, height: false}

schedule:
  optimizer: muon
  weight_decay: 0.1
  clip: 1.0
  validate_every: 100000
  mle:
    epochs: 16
    batch_size: 6
    lr: 4.0e-3
    final_lr: 1.0e-5
    hold: 0.3
    warmup_epochs: 0.5
