"""What the callbacks have in common."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import distributed

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.training.module import CaptioningModule

if TYPE_CHECKING:
    from densecap3d.training.trainer import CaptionTrainer


def run_seed() -> int:
    """The seed of `seed_everything`, from which every random draw follows."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class RunCallback(Callback):
    """A callback that keeps its trainer and its model at hand."""

    trainer: "CaptionTrainer"
    module: CaptioningModule

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, CaptioningModule)
        self.trainer, self.module = trainer, pl_module  # type: ignore[assignment]

    @property
    def data(self) -> ScanDataModule:
        """The trainer's data."""
        return self.trainer.datamodule

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return Path(self.trainer.default_root_dir)

    @property
    def writes(self) -> bool:
        """Whether this process writes the run's results."""
        return self.trainer.is_global_zero and not self.trainer.fast_dev_run

    def log_now(self, values: Mapping[str, float]) -> None:
        """Send numbers to the loggers at the present step, in full precision."""
        for logger in self.trainer.loggers:
            logger.log_metrics({**values, "epoch": self.trainer.current_epoch}, self.trainer.global_step)
            logger.save()

    def gather(self, items: list[Any]) -> list[Any]:
        """The items of all processes."""
        if self.trainer.world_size == 1:
            return items
        parts: list[Any] = [None] * self.trainer.world_size
        distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]
