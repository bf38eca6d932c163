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

data:
  scans: plans/scannet  # densecap3d synth plans --layouts ... --colors ... --points 8000
  annotations: data/scanrefer
  cache: cache

schedule:
  detect: {epochs: 12}

trainer:
  default_root_dir: runs
