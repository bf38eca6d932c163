"""Self-critical sequence training (Rennie et al., CVPR 2017) with a CIDEr reward."""

import torch
from lightning.pytorch import LightningModule, Trainer

from densecap3d.losses.captions import self_critical_loss
from densecap3d.metrics import CiderReward
from densecap3d.models.search import search
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import EOS, PAD
from densecap3d.training.callback import RunCallback
from densecap3d.training.module import CaptioningModule, Terms


class SelfCritical(RunCallback):
    """Rewards an object's beam-search captions for the CIDEr that they gain over its greedy caption.

    Args:
        beams: Captions per object.
        objects: The most objects per step, drawn at random from the batch's described ones.
    """

    def __init__(self, beams: int = 5, objects: int = 32) -> None:
        if beams < 2 or objects < 1:
            raise InputError("SCST needs 2 beams or more, and 1 object or more")
        self.beams, self.objects = beams, objects
        self.reward: CiderReward | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.reward, self.module.self_critical_loss = None, self.loss

    def loss(self, module: CaptioningModule, batch: Batch) -> Terms:
        """The loss under `caption`, and for the log the mean `reward`, `baseline` and `length`."""
        network, decoder = module.network, module.network.decoder
        if self.reward is None:
            assert module.vocabulary
            self.reward = CiderReward(module.data.references("train"), module.vocabulary).to(module.device)
        found = network.detect(batch.points, batch.groups)
        with torch.no_grad():
            _, proposals = module.detection_losses(found, batch)
        rows = list({key: row for row, key in enumerate(batch.caption_keys)}.values())
        rows = [rows[index] for index in torch.randperm(len(rows))[: self.objects].tolist()]
        if not rows:
            return {"caption": batch.points.new_zeros(())}
        chosen = torch.tensor(rows).to(module.device, non_blocking=True)
        scene, proposal, counted = (column[chosen] for column in module.targets(proposals, batch))

        # Search without dropout and without a graph, then score what was found in one pass with both.
        training = decoder.training
        decoder.eval()
        prompt = network.prompt(found, scene, proposal)
        captions, greedy = search(decoder, prompt, self.beams, self.beams), search(decoder, prompt)
        decoder.train(training)
        torch.clear_autocast_cache()  # it now holds half-precision weights that carry no gradient
        keys = [batch.caption_keys[row] for row in rows]
        reward, baseline = self.reward(captions, keys), self.reward(greedy, keys)
        return {
            "caption": self_critical_loss(
                decoder.log_probs(prompt, captions), captions, reward - baseline, counted
            ),
            "reward": reward.mean(),
            "baseline": baseline.mean(),
            "length": ((captions != PAD) & (captions != EOS)).sum(-1).float().mean(),
        }
