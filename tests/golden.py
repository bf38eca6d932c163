"""The inputs of the reference implementations' recorded outputs."""

import json

import numpy as np
import torch

from densecap3d.structures.batch import Batch


def read_json(real_data, name):
    return json.loads((real_data / name).read_text())


def golden_batch(real_data, vocabulary=None, captions=({},)):
    """A copy of the golden scene for each of `captions`, which map object ids to tokens."""
    arrays = {
        name: torch.from_numpy(array) for name, array in np.load(real_data / "golden/input.npz").items()
    }
    slots = {object_id: slot for slot, object_id in enumerate(arrays["object_id"].tolist())}
    point_box = torch.tensor([slots.get(object_id, -1) for object_id in arrays["point_object_id"].tolist()])
    rows = [
        (scene, slots[int(key)], tokens)
        for scene, some in enumerate(captions)
        for key, tokens in some.items()
    ]
    words = [torch.tensor(vocabulary.encode(tokens)) for _, _, tokens in rows]

    def copies(values):
        return values.expand(len(captions), *values.shape).contiguous()

    center, size = copies(arrays["center"].float()), copies(arrays["size"].float())
    return Batch(
        scene_ids=["scene0000_00"] * len(captions),
        draws=[0] * len(captions),
        points=copies(arrays["points"].float()),
        groups=None,
        point_box=copies(point_box),
        center=center,
        size=size,
        label=copies(arrays["label"].long()),
        box_mask=torch.ones(center.shape[:2], dtype=torch.bool),
        rest_center=center,
        rest_size=size,
        turn=copies(torch.eye(3)),
        caption_words=torch.nn.utils.rnn.pad_sequence(words, batch_first=True)
        if words
        else torch.zeros(0, 1).long(),
        caption_scene=torch.tensor([row[0] for row in rows]).long(),
        caption_box=torch.tensor([row[1] for row in rows]).long(),
        caption_mask=torch.ones(len(rows), dtype=torch.bool),
        caption_keys=[],
    )
