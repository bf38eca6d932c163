# The fast recipe for that model, in half its steps.
base: [bica-fast.yaml, small/plans.yaml]

schedule:
  detect: {epochs: 6, lr: 1.2e-2}
  mle: {epochs: 4, lr: 8.0e-3}
  scst: {epochs: 1, lr: 3.0e-4}
