"""What a researcher might add."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from densecap3d.objectives import Objective
from densecap3d.training import BiCAModule


class Shrink(Objective):
    def __init__(self, network):
        super().__init__()
        self.head = nn.Linear(network.detector.width, 1)

    def forward(self, outputs, batch):
        return {"shrink": self.head(outputs.found.features).square().mean()}


class WithHeads(BiCAModule):
    """A head on the module, one on the network, a layer frozen in code, and a term that has no weight."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = nn.Linear(self.config.detector.width, 1)

    def build_network(self, channels, words):
        network = super().build_network(channels, words)
        network.extra = nn.Linear(self.config.detector.width, 1)
        network.detector.voting.requires_grad_(False)
        return network

    def detection_losses(self, found, batch):
        terms, matched = super().detection_losses(found, batch)
        self.log("mine", 7.0)
        return terms | {
            "new": (self.head(found.features) + self.network.extra(found.features)).mean()
        }, matched


class WithAttention(BiCAModule):
    """Its weights have the same shapes for any number of heads."""

    free = ("strength",)

    def __init__(self, heads: int = 4, strength: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.attention = nn.MultiheadAttention(8, heads)


class WithScheduler(BiCAModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


@dataclass(frozen=True)
class Level:
    width: int = 1


class WithSettings(BiCAModule):
    def __init__(
        self,
        levels: tuple[Level, ...] = (),
        top: Level | None = None,
        layer: nn.Module | None = None,
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.levels, self.top = levels, top


class WithFile(BiCAModule):
    data_files = ("hints",)

    def __init__(self, hints: Path | None = None, **kwargs):
        super().__init__(**kwargs)
        self.hints = self.hparams.pop("hints")
