"""SpaCap3D's LightningModule."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from densecap3d.losses.captions import likelihood_loss
from densecap3d.losses.relations import counted_tokens, relation_loss
from densecap3d.losses.votenet import assign, votenet_losses
from densecap3d.losses.votes import vote_loss
from densecap3d.models.spacap3d import SpaCap3D, SpaCap3DConfig
from densecap3d.models.votenet import VoteNetFound
from densecap3d.structures.batch import Batch
from densecap3d.training.module import CaptioningModule, Targets, Terms


@dataclass(frozen=True)
class SpaCap3DLoss:
    """The weights of the loss terms. The defaults are the paper's: ten times VoteNet's for detection.

    Args:
        vote: The L1 distance from votes to their objects' centres.
        objectness: The cross-entropy of being near a box.
        center: The squared distance between predicted and true centres, both ways.
        heading_residual: Keeps the unused heading at 0.
        size_class: The cross-entropy of the class whose mean size the box starts from.
        size_residual: The Huber loss of the size relative to that mean.
        semantic: The cross-entropy of the class.
        caption: The cross-entropy per slot of a caption, and the SCST loss.
        relation: The cross-entropy of the token-to-token relations.
    """

    vote: float = 10.0
    objectness: float = 5.0
    center: float = 10.0
    heading_residual: float = 10.0
    size_class: float = 1.0
    size_residual: float = 10.0
    semantic: float = 1.0
    caption: float = 1.0
    relation: float = 0.1


class SpaCap3DModule(CaptioningModule):
    """SpaCap3D and its ablations.

    Args:
        network: The network's shape.
        loss: The weights of the loss terms.
    """

    protocol = "scan2cap"
    network: SpaCap3D

    def __init__(
        self, network: SpaCap3DConfig = SpaCap3DConfig(), loss: SpaCap3DLoss = SpaCap3DLoss(), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.config = network

    def build_network(self, channels: int, words: int) -> SpaCap3D:
        return SpaCap3D(self.config, channels, words)

    def detection_losses(self, found: VoteNetFound, batch: Batch) -> tuple[Terms, Tensor]:
        assignment = assign(found.detections.query_xyz, batch)
        terms = votenet_losses(found.head, found.detections.center, found.mean_sizes, batch, assignment)
        return {"vote": vote_loss(found.votes, found.seed_rows, batch)} | terms, assignment.proposal

    def caption_losses(self, found: VoteNetFound, batch: Batch, targets: Targets) -> Terms:
        terms, decoder = {}, self.network.decoder
        if self.network.relations:
            box, positive, _, _ = assign(found.detections.query_xyz, batch)
            rows = counted_tokens(positive)
            prompt, logits = self.network.prompt_and_relations(found, *targets[:2], rows)
            terms["relation"] = relation_loss(logits, box.gather(1, rows), positive.gather(1, rows), batch)
        else:
            prompt = self.network.prompt(found, *targets[:2])
        tokens = decoder.targets(batch.caption_words, decoder.length - 1)
        log_probs = decoder.log_probs(prompt, tokens[:, None])[:, 0]
        return terms | {"caption": likelihood_loss(log_probs, tokens, targets.counted, slots=decoder.length)}
