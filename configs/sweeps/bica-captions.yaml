# BiCA's joint MLE phase, for a sixth of the paper's epochs: about 25 validations on ScanRefer.
# Every trial starts from detector.ckpt in the agent's folder: copy a run's best-detect.ckpt there.
name: bica-captions
project: densecap3d
method: bayes
metric: {name: val/cider@0.5, goal: maximize}
early_terminate: {type: hyperband, min_iter: 3, eta: 3}  # compares trials at their 3rd, 9th and 27th validation

command:
  - ${env}
  - lightning
  - fit
  - --config=bica.yaml
  - --model.init_from=detector.ckpt
  - --schedule.detect.epochs=0
  - --schedule.mle.epochs=120
  - --schedule.scst.epochs=0
  - --schedule.validate_every=350
  - --evaluation.meteor=false
  - ${args}

# W&B's Bayes search takes false and null for the first of the values, so they come first.
parameters:
  schedule.mle.lr: {distribution: log_uniform_values, min: 3.0e-5, max: 1.0e-3}
  schedule.mle.detector_lr: {values: [null, 1.0e-6, 1.0e-5]}
  schedule.mle.frozen: {values: [[], [detector]]}
  schedule.mle.augmentation.quarter_turns: {values: [false, true]}
  model.loss.caption: {distribution: log_uniform_values, min: 1.0, max: 20.0}
  model.network.caption_layers: {values: [2, 4]}
