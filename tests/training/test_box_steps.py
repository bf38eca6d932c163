"""A training step of the box captioner."""

import torch
from tests.tiny import built_with_batch, tiny_module

from densecap3d.training.noise import BoxNoise


def test_a_dropped_box_keeps_its_own_colours(rooms, tmp_path):
    module, batch = built_with_batch(tiny_module("boxes"), rooms, tmp_path)
    module.noise = BoxNoise(jitter=0, drop=1, relabel=0)
    torch.manual_seed(0)
    whole, dropped = module.eval().detect(batch, True), module.train().detect(batch, True)
    assert dropped.detections.foreground.sum() < whole.detections.foreground.sum()
    torch.testing.assert_close(dropped.features, whole.features)
