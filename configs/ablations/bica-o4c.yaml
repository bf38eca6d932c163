# BiCA's Table 3, variant 3: O4C without C4O.
base: bica.yaml
model:
  init_args:
    network: {context: o4c}
