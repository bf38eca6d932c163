model:
  class_path: toy.ToyModule
  init_args: {width: 16, points: 1024}
schedule:
  detect: {epochs: 2, lr: 3.0e-3}
  mle: {epochs: 2, lr: 3.0e-3}
  scst: {epochs: 1, lr: 1.0e-5, frozen: [detector]}
