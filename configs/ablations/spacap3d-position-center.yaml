# SpaCap3D's Table 3: the encoder is told the box centre.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {position: center}
