# Vote2Cap-DETR++, which its authors train on Vote2Cap-DETR's schedule.
base: bica.yaml
model:
  class_path: densecap3d.training.Vote2CapPPModule
