# The paper's recipe for a small BiCA on real floor plans, which hold three times as many objects.
base: small/rooms.yaml

model:
  init_args:
    points: 4096
    network:
      detector:
        tokens: {centers: 512, radius: 0.3, neighbors: 16}
        interim: {centers: 320, radius: 0.5, neighbors: 12}
        queries: {centers: 64, radius: 0.3, neighbors: 12}
      caption_length: 32
      local_tokens: 16

schedule:
  detect: {epochs: 12}
