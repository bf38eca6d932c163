# A small BiCA that learns generated rooms on two CPU cores in minutes: `make demo`.
base: bica.yaml

model:
  init_args:
    points: 3072
    network:
      detector:
        width: 64
        dropout: 0.0
        head_dropout: 0.0
        tokens: {centers: 256, radius: 0.35, neighbors: 24}
        token_widths: [32]
        interim: {centers: 192, radius: 0.6, neighbors: 16}
        encoder_radii: [0.64, 1.44]
        queries: {centers: 32, radius: 0.4, neighbors: 16}
        decoder_layers: 2
        decoder_hidden: 128
        sizes: log
      context_queries: {centers: 64, radius: 1.2, neighbors: 16}
      context_layers: 1
      caption_hidden: 128
      caption_length: 20
      local_tokens: 8
      local_objects: 20
      local_details: true
    loss:
      caption: 30
      matching: {center: 1.0}

data:
  scans: demo/rooms/scannet
  annotations: demo/rooms/scanrefer
  cache: demo/cache

schedule:
  clip: 1.0
  detect:
    epochs: 5
    batch_size: 2
    lr: 3.0e-3
    final_lr: 1.0e-4
    warmup_epochs: 0.2
    augmentation: {crop: false, mirror: true, quarter_turns: true, yaw: 0}
  mle:
    epochs: 8
    batch_size: 4
    lr: 4.0e-3
    final_lr: 1.0e-5
    warmup_epochs: 0.2
    detector_lr: 2.0e-4
    captions: all
    augmentation: {yaw: 0}
  scst:
    epochs: 1
    batch_size: 4
    lr: 5.0e-5
    augmentation: {yaw: 0}

evaluation:
  blind_control: true
  examples: 5

trainer:
  default_root_dir: demo/runs
