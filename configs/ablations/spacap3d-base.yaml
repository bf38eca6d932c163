# SpaCap3D's base model: a plain transformer.
base: ablations/spacap3d-d.yaml
model:
  init_args:
    network: {guide: late, position: sinusoid, relations: false}
