"""What the callbacks have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import distributed

from densecap3d.training.module import CaptioningModule

CallbackT = TypeVar("CallbackT", bound=Callback)


class RunCallback(Callback):
    """A callback that keeps its trainer and its model at hand."""

    trainer: Trainer
    module: CaptioningModule

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, CaptioningModule)
        self.trainer, self.module = trainer, pl_module

    @property
    def folder(self) -> Path:
        """The run's folder. Every process must ask at the same time."""
        return Path(self.trainer.log_dir or self.trainer.default_root_dir)

    @property
    def writes(self) -> bool:
        """Whether this process writes the run's results."""
        return self.trainer.is_global_zero and not self.trainer.fast_dev_run  # type: ignore[attr-defined]

    def sibling(self, kind: type[CallbackT]) -> CallbackT:
        """The trainer's callback of that class."""
        return next(item for item in self.trainer.callbacks if isinstance(item, kind))  # type: ignore[attr-defined]

    def log_now(self, values: Mapping[str, float]) -> None:
        """Send numbers to the loggers at the present step."""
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
