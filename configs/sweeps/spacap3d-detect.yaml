# SpaCap3D's detector, on its full schedule: about 27 validations on ScanNet.
name: spacap3d-detect
project: densecap3d
method: bayes
metric: {name: val/map@0.5, goal: maximize}
early_terminate: {type: hyperband, min_iter: 3, eta: 3}  # compares trials at their 3rd, 9th and 27th validation

command:
  - ${env}
  - lightning
  - fit
  - --config=spacap3d.yaml
  - --schedule.mle.epochs=0
  - --schedule.validate_every=1000
  - ${args}

# W&B's Bayes search takes false and null for the first of the values, so they come first.
parameters:
  schedule.detect.lr: {distribution: log_uniform_values, min: 3.0e-4, max: 1.0e-2}
  schedule.detect.drops: {values: [[0.4444, 0.6666, 0.8888], [0.7, 0.9]]}
  schedule.detect.augmentation.quarter_turns: {values: [false, true]}
  model.loss.objectness: {distribution: log_uniform_values, min: 2.0, max: 20.0}
  model.loss.center: {distribution: log_uniform_values, min: 5.0, max: 40.0}
