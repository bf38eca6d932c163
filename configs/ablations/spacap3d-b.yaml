# SpaCap3D's Table 2, row B: early guide, no encoder.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {encoder_layers: 0}
