"""How likely a model finds the references of the objects that it has boxed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from densecap3d.metrics import SceneResult
from densecap3d.models.network import Network
from densecap3d.prediction.predictor import Located
from densecap3d.structures.scan import References
from densecap3d.text.vocabulary import PAD

THRESHOLD = 0.25
"""The IoU at which an object counts as boxed. The lower of the two takes in more captions."""
CAPTIONS_AT_ONCE = 256


class Surprise(NamedTuple):
    """The summed negative log-likelihood of some tokens."""

    nats: float
    tokens: int


def reference_surprises(
    network: Network[Any], located: Located, scenes: Sequence[SceneResult], references: References
) -> list[Surprise]:
    """Score every reference of each boxed object of a batch, `eos` included, given the object's proposal."""
    decoder = network.decoder
    device = located.found.detections.center.device
    boxes, captions = [], []
    for scene_row, scene in enumerate(scenes):
        for object_id, match in scene.matches[THRESHOLD].items():
            for reference in references[scene.scene_id, object_id]:
                boxes.append((scene_row, match.proposal))
                word_ids = decoder.tokenizer.encode(filter(str.strip, reference))
                captions.append(torch.tensor(word_ids, dtype=torch.int64))

    surprises = []
    for start in range(0, len(captions), CAPTIONS_AT_ONCE):
        some = slice(start, start + CAPTIONS_AT_ONCE)
        scene_rows, box_rows = torch.tensor(boxes[some], device=device).T  # (C,) each
        proposals = box_rows if located.proposal is None else located.proposal[scene_rows, box_rows]
        words = pad_sequence(captions[some], batch_first=True, padding_value=PAD).to(device)
        tokens = decoder.targets(words, decoder.length)  # (C, T)
        log_probs = decoder.log_probs(network.prompt(located.found, scene_rows, proposals), tokens[:, None])
        surprises.append(Surprise(-float(log_probs.sum()), int((tokens != PAD).sum())))
    return surprises


def cross_entropy(surprises: Sequence[Surprise]) -> float | None:
    """In nats per token; None if no object was boxed."""
    tokens = sum(surprise.tokens for surprise in surprises)
    return sum(surprise.nats for surprise in surprises) / tokens if tokens else None
