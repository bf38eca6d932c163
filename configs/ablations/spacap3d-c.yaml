# SpaCap3D's Table 2, row C: the encoder without relation supervision.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {relations: false}
