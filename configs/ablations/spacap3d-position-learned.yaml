# SpaCap3D's Table 3: the encoder is told a learned vector for each rank.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {position: learned}
