"""Untrained models that find objects and attend unevenly, and a room with known boxes."""

import json
import re
from base64 import b64decode
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from tests.tiny import NETWORKS, tiny_module

from densecap3d.inference.model import Model
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.scan import Objects, Scan
from densecap3d.text.vocabulary import EOS, SPECIALS, Vocabulary

MARKUP = "</script><img src=x onerror=\"window.injected=1\"><!--<script> $script &amp; 'é'"
WORDS = Vocabulary([*SPECIALS, "a", "red", "chair", "<b>", "by", "the", "door", "."])
VARIANTS = {
    "bica": ("bica", {}),
    "local extras": ("bica", {"local_details": True, "local_objects": 4}),
    "o4c": ("bica", {"context": "o4c"}),
    "knn": ("bica", {"context": "knn"}),
    "vote2cap": (
        "bica",
        {"context": "none", "detector": NETWORKS["bica"]["detector"] | {"sample": "tokens"}},
    ),
    "no local tokens": ("bica", {"local_tokens": 0}),
    "spacap3d": ("spacap3d", {"encoder_layers": 2, "decoder_layers": 2}),
    "late guide": ("spacap3d", {"guide": "late"}),
    "no relations": ("spacap3d", {"relations": False}),
    "no encoder": ("spacap3d", {"encoder_layers": 0}),
    "detector": ("bica", {}),
}


def page_data(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def patch_centers(scan):
    """The (N, 3) centres of the patches of a scan in a page's data."""
    return np.frombuffer(b64decode(scan["centers"]), "<i2").reshape(-1, 3) / scan["unit"]


def room_path(rooms):
    return rooms / "scannet/scans/scene0001_00"


def untrained(variant):
    return Model(untrained_module(variant).predictor)


@torch.no_grad()
def untrained_module(variant):
    kind, settings = VARIANTS[variant]
    torch.manual_seed(0)
    module = tiny_module(kind, **settings).build(None if variant == "detector" else WORDS)
    module.can_caption, network = variant != "detector", module.network
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=1.3 * layer.in_features**-0.5)
    network.detector.voting.mlp.output.weight *= 0.05  # or the votes leave the room
    if kind == "bica":
        network.detector.class_head.output.bias[-1] = -3  # background
        network.detector.size_head.output.weight *= 0.1
        network.detector.size_head.output.bias -= torch.tensor([1.0, 1.0, -2.0])
    else:
        network.decoder.embedding.weight *= 0.3
        network.detector.head.output.weight *= 0.1
        network.detector.head.output.bias[1] += 2  # objectness
        network.decoder.classifier.weight[EOS] *= 0.5
    return module


def two_boxes(name="room", captions=("a red chair", "a blue table")):
    """A 6 x 4 m floor with a tall box in one corner and a wide one in the other, both true and found."""
    rng = np.random.default_rng(0)
    center, size = np.array([[-2, 1, 0.5], [1.5, -1, 0.3]]), np.array([[0.6, 0.6, 1], [1.6, 0.8, 0.6]])
    tops = center[:, None] + size[:, None] * rng.uniform([-0.5, -0.5, 0.5], 0.5, (2, 200, 3))
    xyz = np.vstack([rng.uniform([-3, -2, 0], [3, 2, 0], (1000, 3)), *tops])
    rgb = np.repeat(np.uint8([[150, 150, 150], [200, 0, 0], [0, 0, 200]]), [1000, 200, 200], 0)
    scan = Scan(name, xyz, rgb, objects=Objects(center, size, np.array([2, 4]), np.arange(2)))
    columns = zip(("chair", "table"), (0.9, 0.4), center, size, captions, strict=True)
    objects = [
        DescribedObject(label, score, tuple(c), tuple(s), 0.0, text) for label, score, c, s, text in columns
    ]
    return Description(scan, objects, np.array([0, 0, 1.0]))


def crowd(count=24):
    """The same floor with many small boxes of three classes, and captions as long as people write them."""
    room, text = (
        two_boxes(),
        "is an extraordinarily comfortable one that stands between the bookshelves, by the window",
    )
    objects = [
        replace(
            room[0],
            label=("chair", "armchair", "lamp")[k % 3],
            score=0.9999 - 0.004 * k,
            center=(k % 6 - 2.5, k // 6 - 1.5, 0.2),
            size=(0.4, 0.4, 0.4),
            caption=f"item{k} {text} {'red' if k % 2 else 'covered'}",
        )
        for k in range(count)
    ]
    return replace(room, scan=replace(room.scan, name="crowd", objects=None), objects=objects)


def reframed(description, up, yaw=0.5, unit=1000, origin=(4e8, -5e9, 3e5)):
    """An upright description in another file's frame, and the (3, 3) turn into that frame."""
    up = np.array(up) / np.linalg.norm(up)
    nearest = np.where(abs(up) == abs(up).max(), np.sign(up), 0)
    upright = Rotation.align_vectors(nearest, [0, 0, 1])[0].as_matrix().round()
    turn = (Rotation.from_rotvec(yaw * up) * Rotation.align_vectors(up, nearest)[0]).as_matrix() @ upright
    objects = [
        replace(
            o,
            center=tuple(unit * turn @ o.center + origin),
            size=tuple(unit * abs(upright) @ o.size),
            yaw=yaw,
        )
        for o in description.objects
    ]
    scan = Scan("far", unit * description.scan.xyz @ turn.T + origin)
    return replace(description, scan=scan, objects=objects, up=up, scale=1 / unit), turn
