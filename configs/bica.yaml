# BiCA as the paper trains it, on ScanRefer without 2D features. The network's shape and the loss weights
# are the defaults of BiCAModule: `lightning fit --config bica.yaml --print_config` lists every setting.
model:
  class_path: densecap3d.training.BiCAModule

data:
  tokens: utterance  # for Nr3D, the tokenisation of the published table

schedule:
  weight_decay: 0.1
  clip: 0.1
  detect:
    epochs: 1080
    batch_size: 8
    lr: 5.0e-4
    final_lr: 1.0e-6
    warmup_epochs: 9
    augmentation: {crop: true, mirror: true, yaw: 5}
  mle:
    epochs: 720
    batch_size: 8
    lr: 1.0e-4
    final_lr: 1.0e-6
    detector_lr: 1.0e-6
    augmentation: {quarter_turns: true, yaw: 5}  # a mirrored room would make "left of" false
  scst:
    epochs: 180
    batch_size: 2
    lr: 1.0e-6
    frozen: [detector, context]
    augmentation: {quarter_turns: true, yaw: 5}
