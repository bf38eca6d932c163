# What the study's ablations of BiCA share: the small model, with help to learn boxes and colours in a minute.
base: small/rooms.yaml

model:
  init_args:
    network:
      detector: {sizes: log}
      local_tokens: 32
      local_details: true
    loss:
      caption: 30
      matching: {center: 1.0}

schedule:
  clip: 1.0
  detect: {final_lr: 1.0e-4}
  mle: {batch_size: 4, lr: 4.0e-3, final_lr: 1.0e-5, captions: all}
