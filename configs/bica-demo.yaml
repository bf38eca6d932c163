# The fast recipe for a small BiCA, which learns generated rooms on two CPU cores in minutes: `make demo`.
# Their objects are large and their captions all alike, so it does without what the real floor plans need.
base: [bica-fast.yaml, small/rooms.yaml]

model:
  init_args:
    decoding: beam
    network:
      detector: {fit_points: 0}
      local_objects: 12
      local_boxes: 0

schedule:
  detect: {epochs: 2, lr: 1.2e-2}
  mle: {epochs: 4, lr: 3.0e-3, detector_lr: null}
  scst: {epochs: 1, lr: 1.0e-5}

evaluation:
  blind_control: true
  examples: 5
