# Compile the training step: lightning fit --config bica.yaml --config compile.yaml
compile:
  enabled: true
