# The fast recipe for that model. With the detector frozen, a caption step costs half as much.
base: [bica-fast.yaml, small/plans.yaml]

model:
  init_args:
    samples: 64
    network: {local_tokens: 8}

schedule:
  validate_every: 100000
  detect: {epochs: 12, lr: 1.2e-2}
  mle: {epochs: 20, batch_size: 4, lr: 6.0e-3, objectives: [caption], frozen: [detector]}
  scst: {epochs: 0, lr: 1.0e-4}
