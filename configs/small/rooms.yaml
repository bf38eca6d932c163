# The paper's recipe for a BiCA that one CPU core trains on generated rooms in minutes. Dropout, crops and
# small turns only slow so short a run down.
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
      context_queries: {centers: 64, radius: 1.2, neighbors: 16}
      context_layers: 1
      caption_hidden: 128
      caption_length: 20
      local_tokens: 8

data:
  scans: demo/rooms/scannet
  annotations: demo/rooms/scanrefer
  cache: demo/cache

schedule:
  detect:
    epochs: 4
    batch_size: 2
    lr: 3.0e-3
    warmup_epochs: 0.2
    augmentation: {crop: false, quarter_turns: true, yaw: 0}
  mle: {epochs: 8, batch_size: 2, lr: 3.0e-3, warmup_epochs: 0.2, augmentation: {yaw: 0}}
  scst: {epochs: 2, augmentation: {yaw: 0}}

trainer:
  default_root_dir: demo/runs
