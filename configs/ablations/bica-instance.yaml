# BiCA's Table 3, variant 1: instance queries only.
base: bica.yaml
model:
  init_args:
    network: {context: none}
