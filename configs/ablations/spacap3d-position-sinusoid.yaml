# SpaCap3D's Table 3: the encoder is told sinusoids of the rank.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {position: sinusoid}
