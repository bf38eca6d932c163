# SpaCap3D on ScanRefer. To start from a published detector, as the paper does, add
#   --model.init_from model.pth --schedule.detect.epochs 0
model:
  class_path: densecap3d.training.SpaCap3DModule

data:
  tokens: given  # for Nr3D, the tokenisation of the published table

schedule:
  weight_decay: 1.0e-5
  decoupled: false
  clip: null
  detect:
    epochs: 180
    batch_size: 8
    lr: 1.0e-3
    drops: [0.4444, 0.6666, 0.8888]  # after 80, 120 and 160 epochs
    augmentation: {mirror: true, yaw: 5, tilt: 5, shift: 0.5}
  mle:
    # On ScanRefer: 16,543 steps and 1.83 million captions, as many captions as the paper's 50 epochs.
    epochs: 233
    batch_size: 8
    lr: 1.0e-3
    captions: per_object
    augmentation: {quarter_turns: true, yaw: 5, tilt: 5, shift: 0.5}
  scst:
    epochs: 0  # the paper has no such phase
    batch_size: 2
    lr: 1.0e-5
    frozen: [detector, context]
    augmentation: {quarter_turns: true, yaw: 5}
