"""Sequence-level distillation (Kim and Rush, 2016) of the consensus into the greedy caption."""

import copy
from typing import Any

import torch
from torch import Tensor

from densecap3d.losses.captions import likelihood_loss
from densecap3d.models.network import Network
from densecap3d.objectives.base import Objective, Outputs, Terms
from densecap3d.ops.shapes import ragged
from densecap3d.prediction.consensus import consensus
from densecap3d.prediction.decoding import Method
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import ObjectKey, References
from densecap3d.text.vocabulary import PAD


class ConsensusDistillation(Objective):
    """Teaches the box captioner to write at once what its consensus decoding would choose.

    The teacher is the network as it stood at this objective's first step. It captions each described object
    once, from the true boxes, so the first epoch takes the longest.

    Args:
        network: The box captioner.
        samples: How many captions of an object the teacher draws.

    Attributes:
        teacher_weights: None before the first step. The module keeps them in `last.ckpt`.
    """

    def __init__(self, network: Network, samples: int = 16) -> None:
        super().__init__()
        if not network.needs_boxes:
            raise InputError("ConsensusDistillation is for the box captioner")
        self.samples = Method("consensus", samples=samples).samples
        self.setup({})

    def setup(self, references: References) -> None:
        self.teacher_weights: dict[str, Tensor] | None = None
        self.captions: dict[ObjectKey, list[int]] = {}
        # In a list, so that it is no submodule: it is neither trained nor saved with the model's weights.
        self._teacher: list[Network[Any]] = []

    def forward(self, outputs: Outputs, batch: Batch) -> Terms:
        """The cross-entropy per token of the teacher's captions, under `caption`."""
        if not batch.caption_keys:
            return {"caption": batch.center.new_zeros(())}
        network, targets = outputs.network, outputs.targets
        tokens = self._teachers_captions(network, batch)
        prompt = network.prompt(outputs.found, targets.scene, targets.proposal)
        log_probs = network.decoder.log_probs(prompt, tokens[:, None])[:, 0]
        return {"caption": likelihood_loss(log_probs, tokens, targets.counted)}

    def _teachers_captions(self, network: Network[Any], batch: Batch) -> Tensor:
        """(C, T) tokens for the objects of the batch's captions."""
        keys, device = batch.caption_keys, batch.center.device
        new_rows = {key: row for row, key in enumerate(keys) if key not in self.captions}
        if new_rows:
            written = self._write(self._frozen_copy(network), batch, list(new_rows.values()))
            for key, tokens in zip(new_rows, written.tolist(), strict=True):
                self.captions[key] = [token for token in tokens if token != PAD]

        captions = [self.captions[key] for key in keys]
        captions += [captions[0]] * (len(batch.caption_scene) - len(keys))  # for the batch's padding
        length = max(map(len, captions)) if ragged(device) else network.decoder.length
        padded = [tokens + [PAD] * (length - len(tokens)) for tokens in captions]
        return torch.tensor(padded).to(device, non_blocking=True)

    @torch.no_grad()
    def _write(self, teacher: Network[Any], batch: Batch, rows: list[int]) -> Tensor:
        """The teacher's (len(rows), T) consensus for the objects of some of the batch's captions."""
        found, _ = teacher.locate(batch.points, batch.groups, batch.boxes)
        prompt = teacher.prompt(found, batch.caption_scene[rows], batch.caption_box[rows])
        return consensus(teacher.decoder, prompt, self.samples)

    def _frozen_copy(self, network: Network[Any]) -> Network[Any]:
        if not self._teacher:
            teacher = copy.deepcopy(network).eval().requires_grad_(False)
            if self.teacher_weights is not None:  # the run was resumed
                teacher.load_state_dict(self.teacher_weights)
            self.teacher_weights = teacher.state_dict()
            self._teacher.append(teacher)
        return self._teacher[0]
