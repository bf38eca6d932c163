"""A small untrained model, and a room for it to look at."""

import torch

from densecap3d import read_scan
from densecap3d.training import SpaCap3DModule
from densecap3d.training.weights import in_memory


def save_detector(path):
    """A checkpoint of a VoteNet that takes every proposal for an object."""
    torch.manual_seed(0)
    module = SpaCap3DModule(points=2500).build(None)
    bias = module.network.detector.head.output.bias
    bias.data[:2] = torch.tensor([-1.0, 1.0])
    torch.save(in_memory(module).content, path)
    return path


def read_room(rooms, index=0):
    return read_scan(sorted((rooms / "scannet/scans").iterdir())[index])
