"""Self-critical sequence training (Rennie et al., CVPR 2017) with a CIDEr reward."""

import torch
from torch import Tensor

from densecap3d.losses.captions import self_critical_loss
from densecap3d.metrics import CiderReward
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.search import advance, search
from densecap3d.objectives.base import Objective, Outputs, Terms
from densecap3d.ops.shapes import ragged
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
        self.beams, self.objects, self.advance = beams, objects, advance

    def setup(self, references: References) -> None:
        self.references = references
        self.reward: CiderReward | None = None

    def weight(self, term: str) -> float:
        return float(term == "caption")

    def forward(self, outputs: Outputs, batch: Batch) -> Terms:
        """The loss under `caption`, and for the log the mean `reward`, `baseline` and `length`."""
        if not len(batch.caption_words):
            return {"caption": batch.points.new_zeros(())}
        rows, real = self._choose(batch)
        scene, proposal, counted = (column[rows] for column in outputs.targets)
        decoder = outputs.network.decoder
        # Search without dropout and without a graph, then score what was found in one pass with both.
        modes = [(layer, layer.training) for layer in decoder.modules()]
        decoder.eval()
        prompt = outputs.network.prompt(outputs.found, scene, proposal)
        written, rewards = self._write(decoder, prompt, batch)
        for layer, mode in modes:
            layer.training = mode
        captions, (reward, baseline) = written[:, :-1], rewards.split([self.beams, 1], 1)
        log_probs = decoder.log_probs(prompt, captions)
        length = ((captions != PAD) & (captions != EOS)).sum(-1).float()
        means = {"reward": reward.mean(1), "baseline": baseline[:, 0], "length": length.mean(1)}
        loss = self_critical_loss(log_probs, captions, reward - baseline, counted & real)
        return {"caption": loss} | {
            name: (values * real).sum() / real.sum().clamp(min=1) for name, values in means.items()
        }

    @torch.compiler.disable
    def _choose(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Rows of the batch's captions, one an object, and which of them are no padding."""
        distinct = list({key: row for row, key in enumerate(batch.caption_keys)}.values())
        rows = [distinct[index] for index in torch.randperm(len(distinct))[: self.objects].tolist()]
        device = batch.points.device
        slots = range(len(rows) if rows and ragged(device) else self.objects)
        # Kept here, since a list that passes through compiled code has that compiled again for each value.
        self.rows = [rows[slot % len(rows)] if rows else 0 for slot in slots]
        return torch.tensor(self.rows).to(device, non_blocking=True), torch.arange(
            len(slots), device=device
        ) < len(rows)

    @torch.compiler.disable
    def _write(self, decoder: Captioner, prompt: Prompt, batch: Batch) -> tuple[Tensor, Tensor]:
        """(C, beams + 1, T) captions, the greedy one last, and their (C, beams + 1) rewards."""
        captions = search(decoder, prompt, self.beams, self.beams, greedy=True, advance=self.advance)
        torch.clear_autocast_cache()  # it may now hold half-precision weights that carry no gradient
        if self.reward is None:
            self.reward = CiderReward(self.references, decoder.tokenizer).to(captions.device)
        keys = batch.caption_keys or [next(iter(self.references))]
        return captions, self.reward(captions, [keys[row] for row in self.rows])
