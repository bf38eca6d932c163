# SpaCap3D's Table 2, row D, and Table 3, vote centre: the full model. Both tables use xyz and height only.
base: spacap3d.yaml
model:
  init_args:
    features: {color: false, normal: false}
    network: {guide: early, position: vote, relations: true}
