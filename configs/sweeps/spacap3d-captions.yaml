# SpaCap3D's joint MLE phase, on its full schedule: about 28 validations on ScanRefer.
# Every trial starts from detector.ckpt in the agent's folder: copy a run's best-detect.ckpt there.
name: spacap3d-captions
project: densecap3d
method: bayes
metric: {name: val/cider@0.5, goal: maximize}
early_terminate: {type: hyperband, min_iter: 3, eta: 3}  # compares trials at their 3rd, 9th and 27th validation

command:
  - ${env}
  - lightning
  - fit
  - --config=spacap3d.yaml
  - --model.init_from=detector.ckpt
  - --schedule.detect.epochs=0
  - --schedule.validate_every=600
  - --evaluation.meteor=false
  - ${args}

# W&B's Bayes search takes false and null for the first of the values, so they come first.
parameters:
  schedule.mle.lr: {distribution: log_uniform_values, min: 1.0e-4, max: 3.0e-3}
  schedule.mle.final_lr: {values: [null, 1.0e-5]}
  model.loss.relation: {distribution: log_uniform_values, min: 0.01, max: 1.0}
  model.network.dropout: {values: [0.0, 0.1, 0.2]}
  model.network.encoder_layers: {values: [2, 4, 6]}
  model.network.decoder_layers: {values: [2, 4, 6]}
