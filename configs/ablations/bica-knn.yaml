# BiCA's Table 3, variant 2: the mean of the 16 nearest context queries.
base: bica.yaml
model:
  init_args:
    network: {context: knn}
