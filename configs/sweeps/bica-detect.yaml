# BiCA's detector, for a sixth of the paper's epochs: about 27 validations on ScanNet.
name: bica-detect
project: densecap3d
method: bayes
metric: {name: val/map@0.5, goal: maximize}
early_terminate: {type: hyperband, min_iter: 3, eta: 3}  # compares trials at their 3rd, 9th and 27th validation

command:
  - ${env}
  - lightning
  - fit
  - --config=bica.yaml
  - --schedule.detect.epochs=180
  - --schedule.mle.epochs=0
  - --schedule.scst.epochs=0
  - --schedule.validate_every=1000
  - ${args}

# W&B's Bayes search takes false and null for the first of the values, so they come first.
parameters:
  schedule.detect.lr: {distribution: log_uniform_values, min: 1.0e-4, max: 2.0e-3}
  schedule.detect.augmentation.crop: {values: [false, true]}
  schedule.weight_decay: {values: [0.01, 0.1]}
  schedule.clip: {values: [null, 0.1, 1.0]}
  model.loss.vote: {distribution: log_uniform_values, min: 2.0, max: 20.0}
  model.loss.giou: {distribution: log_uniform_values, min: 2.0, max: 20.0}
