"""The LightningModules of the published models."""

from collections.abc import Callable
from typing import Any

from densecap3d.losses.captions import likelihood_loss
from densecap3d.losses.relations import counted_tokens, relation_loss
from densecap3d.losses.votenet import assign
from densecap3d.models.attention import Records
from densecap3d.models.bica import BiCAConfig
from densecap3d.models.parts import DetectorOutput
from densecap3d.models.spacap3d import SpaCap3D, SpaCap3DConfig
from densecap3d.models.vote2cap_pp import Vote2CapPPConfig
from densecap3d.objectives import BiCALoss, DetectionLoss, SetLoss, SpaCap3DLoss, Targets, Terms, VoteNetLoss
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError
from densecap3d.training.module import CaptioningModule


class BiCAModule(CaptioningModule):
    """BiCA, its ablations and Vote2Cap-DETR.

    Args:
        network: The network's shape.
        loss: The weights of the loss terms.

    Example:
        >>> module = BiCAModule(BiCAConfig(context="knn"), BiCALoss(caption=10), points=20_000)
    """

    beams = 5

    def __init__(
        self, network: BiCAConfig = BiCAConfig(), loss: BiCALoss = BiCALoss(), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.config, self.loss = network, loss
        self.detection_loss = _detection_loss(self.detection_loss, SetLoss, loss)


class Vote2CapPPModule(CaptioningModule):
    """Vote2Cap-DETR++.

    Args:
        network: The network's shape.
        loss: The weights of the loss terms.
    """

    beams = 5

    def __init__(
        self, network: Vote2CapPPConfig = Vote2CapPPConfig(), loss: BiCALoss = BiCALoss(), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.config, self.loss = network, loss
        self.detection_loss = _detection_loss(self.detection_loss, SetLoss, loss)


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
        self.config, self.loss = network, loss
        self.detection_loss = _detection_loss(self.detection_loss, VoteNetLoss, loss)

    def caption_losses(self, found: DetectorOutput, batch: Batch, targets: Targets) -> Terms:
        """The cross-entropy per slot of a caption and, from the same encoder pass, of the relations."""
        network, decoder = self.network, self.network.decoder
        terms: Terms = {}
        records: Records | None = [] if network.relations else None
        prompt = network.prompt(found, targets.scene, targets.proposal, records)
        if network.relations and records:
            box, positive, _, _ = assign(found.detections.query_xyz, batch)
            rows = counted_tokens(positive)
            logits = network.relations(**records[0], tokens=rows)
            terms["relation"] = relation_loss(logits, box.gather(1, rows), positive.gather(1, rows), batch)
        tokens = decoder.targets(batch.caption_words, decoder.length - 1)
        log_probs = decoder.log_probs(prompt, tokens[:, None])[:, 0]
        return terms | {"caption": likelihood_loss(log_probs, tokens, targets.counted, slots=decoder.length)}


def _detection_loss(
    given: DetectionLoss | None, own: Callable[[Any], DetectionLoss], loss: Any
) -> DetectionLoss:
    """The model's own with the weights in `loss`, or the handed-in one, unless it would overrule any."""
    if given is None:
        return own(loss)
    for name, value in vars(loss).items():
        changed = value != getattr(type(loss), name) and name not in ("caption", "relation")
        if changed and given.weight(name) not in (None, value):
            raise InputError(f"model.loss.{name} is not used: the handed-in detection_loss has its own")
    return given
