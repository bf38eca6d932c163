"""The callback that keeps `last.ckpt` fresh."""

import signal
import threading
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_info

from densecap3d.training.callback import RunCallback


class Saving(RunCallback, Checkpoint):  # which Lightning calls after all other callbacks
    """Writes `checkpoints/last.ckpt` on a timer, after each validation, at the end, and on SIGTERM.

    Args:
        minutes: The time between checkpoints, which is the most that a killed run loses.
    """

    def __init__(self, minutes: float = 10.0) -> None:
        self.minutes = minutes

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.path = self.folder / "checkpoints" / "last.ckpt"
        self.saved_at, self.validated, self.terminated = time.monotonic(), False, False
        self.within_epoch = False
        if self.writes:
            for leftover in self.path.parent.glob(".*.partial"):  # of a process killed while it wrote
                leftover.unlink()
        if threading.current_thread() is threading.main_thread():
            # Lightning's handler would leave without saving. It puts the earlier one back when fit ends.
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # The last step of an epoch waits for its validation, and half-accumulated gradients cannot be saved.
        self.within_epoch = batch_idx + 1 < trainer.num_training_batches
        if self.within_epoch and (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self._save_if(False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.within_epoch:  # Lightning would resume an epoch that a limit cut short as a finished one
            self._save_if(self.validated or trainer.current_epoch + 1 >= (trainer.max_epochs or 0))

    def _save_if(self, due: bool) -> None:
        """Every process reaches this at the same step, and all do what any of them wants."""
        anyone = self.trainer.strategy.reduce_boolean_decision
        due = due or self.trainer.should_stop or self.trainer.global_step == self.trainer.max_steps
        due = due or self.terminated or time.monotonic() - self.saved_at >= 60 * self.minutes
        if self.trainer.fast_dev_run or not anyone(due, all=False):  # type: ignore[attr-defined]
            return
        self.trainer.save_checkpoint(self.path, weights_only=False)
        self.saved_at, self.validated = time.monotonic(), False
        if anyone(self.terminated, all=False):
            rank_zero_info(f"Stopped by SIGTERM. Continue with --ckpt_path {self.path}")
            raise SystemExit(128 + signal.SIGTERM)
