# BiCA in half the paper's steps. docs/study.md measures each change on small models. The rates at this size
# are estimates from those, and we have not run them on ScanNet.
base: bica.yaml

model:
  init_args:
    decoding: consensus
    samples: 32
    network:
      detector: {sizes: log, foreground: 0.7, fit_points: 64}
      local_details: true
      local_boxes: 16
    loss: {vote: 30, overlap: 0.1}

schedule:
  optimizer: muon
  norm_batches: 8
  detect: {epochs: 540, lr: 2.0e-3, hold: 0.4}
  mle: {epochs: 360, lr: 2.0e-4, hold: 0.4}
  scst: {epochs: 90, lr: 2.0e-6}
