# Vote2Cap-DETR, BiCA's baseline: queries are sampled before they vote, and there is no context branch.
base: bica.yaml
model:
  init_args:
    network:
      detector: {sample: tokens}
      context: none
