# The fast recipe for a small BiCA, which learns generated rooms on two CPU cores in minutes: `make demo`.
base: [bica-fast.yaml, small/rooms.yaml]

model:
  init_args:
    network: {local_objects: 12}

schedule:
  detect: {epochs: 2, lr: 1.2e-2}
  mle: {epochs: 4, lr: 3.0e-3, detector_lr: null}
  scst: {epochs: 1, lr: 1.0e-5}

evaluation:
  blind_control: true
  examples: 5
