# SpaCap3D's Table 2, row A: late guide, no encoder.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {guide: late, encoder_layers: 0}
