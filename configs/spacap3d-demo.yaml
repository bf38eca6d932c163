# A small SpaCap3D that learns generated rooms on two CPU cores in minutes: `make demo MODEL=spacap3d`.
base: spacap3d.yaml

model:
  init_args:
    points: 3072
    network:
      detector:
        width: 64
        level1: {centers: 256, radius: 0.35, neighbors: 24}
        level2: {centers: 192, radius: 0.6, neighbors: 16}
        level3: {centers: 64, radius: 1.0, neighbors: 12}
        level4: {centers: 24, radius: 1.6, neighbors: 12}
        proposals: {centers: 32, radius: 0.5, neighbors: 16}
      heads: 4
      hidden: 128
      dropout: 0.0
      encoder_layers: 2
      decoder_layers: 2
      caption_length: 20
      vote_details: true
    loss:
      caption: 60
      vote: 20
      semantic: 5
      size_class: 3
      size_residual: 100
      center: 40

data:
  scans: demo/rooms/scannet
  annotations: demo/rooms/scanrefer
  cache: demo/cache

schedule:
  clip: 1.0
  weight_decay: 0.05
  decoupled: true
  detect:
    epochs: 6
    batch_size: 2
    lr: 5.0e-3
    final_lr: 1.0e-4
    drops: []
    warmup_epochs: 0.2
    augmentation: {quarter_turns: true, yaw: 0, tilt: 0, shift: 0}
  mle:
    epochs: 6
    batch_size: 4
    captions: all
    lr: 3.0e-3
    final_lr: 1.0e-5
    warmup_epochs: 0.2
    augmentation: {yaw: 0, tilt: 0, shift: 0}
  scst:
    epochs: 1
    batch_size: 4
    lr: 5.0e-5
    frozen: [detector, context, prompter]
    augmentation: {yaw: 0}

evaluation:
  blind_control: true
  examples: 5

trainer:
  default_root_dir: demo/runs
