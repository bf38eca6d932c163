# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: -1
  min_epochs: null
  max_steps: 14
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: densecap3d.training.BiCAModule
  init_args:
    network:
      detector:
        width: 24
        heads: 2
        dropout: 0.1
        tokens:
          centers: 96
          radius: 0.5
          neighbors: 8
        token_widths:
        - 8
        interim:
          centers: 48
          radius: 0.8
          neighbors: 8
        encoder_radii:
        - 0.8
        - 1.6
        encoder_hidden: 16
        queries:
          centers: 16
          radius: 0.5
          neighbors: 8
        sample: votes
        decoder_layers: 2
        decoder_hidden: 16
        head_dropout: 0.3
        sizes: log
        foreground: 0.7
      context: o4c+c4o
      context_queries:
        centers: 24
        radius: 1.2
        neighbors: 8
      context_layers: 1
      caption_layers: 2
      caption_hidden: 32
      caption_length: 16
      local_tokens: 8
      local_details: true
      local_objects: 4
    loss:
      vote: 30.0
      giou: 10.0
      cls: 1.0
      center: 5.0
      size: 1.0
      caption: 5.0
      background: 0.25
      matching:
        giou: 2.0
        label: 1.0
        center: 0.0
      overlap: 0.1
      guess: 10.0
    features: null
    points: 512
    init_from: null
    init_captions: true
data:
  scans: rooms/scannet
  annotations: rooms/scanrefer
  cache: cache
  multiview: null
  tokens: utterance
  workers: null
  eval_batch_size: 8
  eval_seeds: 1
  predict_split: null
schedule:
  detect:
    epochs: 2
    batch_size: 3
    lr: 0.01
    final_lr: 1.0e-06
    drops: []
    warmup_epochs: 0.0
    detector_lr: null
    frozen: []
    augmentation:
      crop: true
      mirror: true
      quarter_turns: false
      yaw: 5.0
      tilt: 0
      shift: 0
    captions: per_object
    hold: 0.4
  mle:
    epochs: 2
    batch_size: 3
    lr: 0.0002
    final_lr: 1.0e-06
    drops: []
    warmup_epochs: 0.0
    detector_lr: 1.0e-06
    frozen: []
    augmentation:
      crop: false
      mirror: false
      quarter_turns: true
      yaw: 5.0
      tilt: 0
      shift: 0
    captions: per_object
    hold: 0.4
  scst:
    epochs: 1
    batch_size: 3
    lr: 2.0e-06
    final_lr: null
    drops: []
    warmup_epochs: 0.0
    detector_lr: null
    frozen:
    - detector
    - context
    augmentation:
      crop: false
      mirror: false
      quarter_turns: true
      yaw: 5.0
      tilt: 0
      shift: 0
    captions: per_object
    hold: 0.0
  weight_decay: 0.1
  decoupled: true
  clip: 0.1
  validate_every: 1
  optimizer: muon
scst:
  beams: 5
  objects: 32
evaluation:
  protocol: null
  beams: null
  meteor: false
  blind_control: false
  examples: 0
saving:
  minutes: 10.0
wandb:
  enabled: null
  project: null
  entity: null
  name: null
  captions: 100
  scenes: 2
ckpt_path: null
