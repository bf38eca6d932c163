# BiCA's Table 3, variant 4: the full model.
base: bica.yaml
model:
  init_args:
    network: {context: o4c+c4o}
