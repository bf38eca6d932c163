"""Self-critical sequence training (Rennie et al., CVPR 2017) with a CIDEr reward."""

from itertools import cycle

import torch
from torch import Tensor

from densecap3d.losses.captions import self_critical_loss
from densecap3d.metrics import CiderReward
from densecap3d.models.search import search
from densecap3d.objectives.base import Objective, Outputs, Terms
from densecap3d.ops.shapes import capturing, ragged
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import References
from densecap3d.text.vocabulary import EOS, PAD


class SelfCritical(Objective):
    """Rewards an object's beam-search captions for the CIDEr that they gain over its greedy caption.

    Args:
        beams: Captions per object.
        objects: The most objects per step, drawn at random from the batch's described ones.
    """

    def __init__(self, beams: int = 5, objects: int = 32) -> None:
        super().__init__()
        if beams < 2 or objects < 1:
            raise InputError("SCST needs 2 beams or more, and 1 object or more")
        self.beams, self.objects = beams, objects

    def setup(self, references: References) -> None:
        self.references = references
        self.reward: CiderReward | None = None

    def weight(self, term: str) -> float:
        return float(term == "caption")

    def forward(self, outputs: Outputs, batch: Batch) -> Terms:
        """The loss under `caption`, and for the log the mean `reward`, `baseline` and `length`."""
        if not len(batch.caption_words):
            return {"caption": batch.points.new_zeros(())}
        decoder = outputs.network.decoder
        device = batch.points.device
        if self.reward is None:
            self.reward = CiderReward(self.references, decoder.tokenizer).to(device)
            # Where every CUDA graph reads the draw of its step.
            self.replayed = torch.zeros(3, self.objects, dtype=torch.int64, device=device)
        drawn = self.replayed if capturing(device) else self._draw(batch).to(device, non_blocking=True)
        rows, objects, real = drawn  # (C,) each
        scene, proposal, counted = (column[rows] for column in outputs.targets)

        # Search without dropout and without a gradient, then score what was found in one pass with both.
        modes = [(layer, layer.training) for layer in decoder.modules()]
        decoder.eval()
        prompt = outputs.network.prompt(outputs.found, scene, proposal)
        written = search(decoder, prompt, self.beams, self.beams, greedy=True)  # (C, beams + 1, T)
        torch.clear_autocast_cache()  # it may now hold half-precision weights that carry no gradient
        for layer, mode in modes:
            layer.training = mode
        captions = written[:, :-1]  # all but the greedy one
        log_probs = decoder.log_probs(prompt, captions)

        reward, baseline = self.reward.score(written, objects).split([self.beams, 1], 1)
        loss = self_critical_loss(log_probs, captions, reward - baseline, counted & real.bool())
        length = ((captions != PAD) & (captions != EOS)).sum(-1).float()
        logged = {"reward": reward.mean(1), "baseline": baseline[:, 0], "length": length.mean(1)}
        means = {name: (values * real).sum() / real.sum().clamp(min=1) for name, values in logged.items()}
        return {"caption": loss} | means

    def before_replay(self, batch: Batch) -> None:
        self.replayed.copy_(self._draw(batch), non_blocking=True)

    def _draw(self, batch: Batch) -> Tensor:
        """Draw the step's objects, and fill any fixed number of slots with repeats.

        Returns:
            (3, C): each one's row among the batch's captions, its row in the reward, and 0 for a repeat.
        """
        assert self.reward is not None
        caption_rows = {key: row for row, key in enumerate(batch.caption_keys)}
        objects = [(row, self.reward.rows[key]) for key, row in caption_rows.items()]
        drawn = [objects[index] for index in torch.randperm(len(objects))[: self.objects].tolist()]
        slots = len(drawn) if drawn and ragged(batch.points.device) else self.objects
        filled = zip(range(slots), cycle(drawn or [(0, 0)]))
        return torch.tensor([(*rows, slot < len(drawn)) for slot, rows in filled]).T.contiguous()
