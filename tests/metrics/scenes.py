"""Small scenes for the tests of matching and scoring."""

import numpy as np
import torch

from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.scan import Objects

WORDS = ["a", "brown", "chair", "by", "the", "table", "."]


def cubes(xs, labels=None):
    """Unit cubes along x, well away from the origin, with the ids 10, 11, ..."""
    center = np.array([[x, 5, 0] for x in xs], np.float32).reshape(-1, 3)
    label = np.array(labels or [0] * len(xs), np.int64)
    return Objects(center, np.ones_like(center), label, 10 + np.arange(len(xs)))


def proposed(xs, **fields):
    """Kept unit cubes of class 0 along x, best first. A shift of d leaves an IoU of (1 - d) / (1 + d)."""
    center, count = torch.from_numpy(cubes(xs).center), len(xs)
    every = torch.ones(count, dtype=torch.bool)
    defaults = {
        "center": center,
        "size": torch.ones_like(center),
        "objectness": torch.linspace(0.9, 0.6, count),
        "class_prob": torch.eye(len(CLASSES))[[0] * count],
        "query_xyz": center,
        "ranked": every,
        "kept": every,
    }
    return Proposals(**defaults | fields)


def random_scenes(count, seed=0):
    """References, and per scene its captioned proposals and true objects."""
    rng = np.random.default_rng(seed)

    def sentence():
        return tuple(rng.choice(WORDS, rng.integers(4, 12)).tolist())

    references, scenes = {}, {}
    for index in range(count):
        name, xs = f"scene{index:04}_00", [0, 3, 6, 9]
        references |= {(name, object_id): [sentence(), sentence()] for object_id in (10, 11, 12)}
        shifted = (np.repeat(xs, 2) + rng.uniform(-1, 1, 8)).tolist()
        class_prob = torch.from_numpy(rng.dirichlet(np.ones(len(CLASSES)), 8)).float()
        proposals = proposed(shifted, class_prob=class_prob, captions=[" ".join(sentence()) for _ in shifted])
        scenes[name] = proposals, cubes(xs, rng.integers(0, 3, 4).tolist())
    return references, scenes


def results_of(evaluator, scenes):
    return [
        evaluator.match(name, proposals, objects).with_captions(dict(enumerate(proposals.captions)))
        for name, (proposals, objects) in scenes.items()
    ]
