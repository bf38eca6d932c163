# The box captioner: sentences from given boxes, their labels and one colour each. See docs/boxes.md.
model:
  class_path: densecap3d.training.BoxCaptionerModule
  init_args:
    points: 8192  # only for scans that have points, to colour their boxes
    samples: 64
    features: {normal: false, height: false}
    network:
      detector: {width: 96, reads: boxes}
      neighbors: 16
      caption_hidden: 192
    noise: {jitter: 0.1, drop: 0.3, relabel: 0.0, confuse: 0.35, color: 0.06, coarsen: 0.1}
    objectives:
      distill: {class_path: densecap3d.objectives.ConsensusDistillation, init_args: {samples: 16}}

data:
  max_words: 800

schedule:
  optimizer: muon
  weight_decay: 0.3
  clip: 1.0
  validate_every: 100000
  mle:
    epochs: 32
    batch_size: 8
    lr: 4.0e-3
    final_lr: 1.0e-5
    hold: 0.3
    warmup_epochs: 0.5
  extra:
    distill:  # for greedy decoding
      objectives: [distill]
      epochs: 8
      batch_size: 8
      lr: 2.0e-3
      final_lr: 1.0e-5
      hold: 0.3
      warmup_epochs: 0.2
