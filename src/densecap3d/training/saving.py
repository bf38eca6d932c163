"""The callback that keeps `last.ckpt` fresh, and saves it when the run is told to stop."""

import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_info

from densecap3d.formats.tensors import load_tensors, save_tensors
from densecap3d.structures.errors import InputError
from densecap3d.structures.signals import Stopped, handle
from densecap3d.training.callback import RunCallback
from densecap3d.training.folder import LAST

STEPS_BETWEEN_VOTES = 8
"""Asking the other processes whether to save makes a GPU wait, so it is not done at every step."""


class AtomicCheckpointIO(CheckpointIO):
    """Replaces a checkpoint only once the new one is whole and on the disk, and checks what it reads."""

    def __init__(self) -> None:
        self.at_hand: dict[str, dict[str, Any]] = {}  # by path, what has been read already

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        try:
            save_tensors(checkpoint, Path(path))
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. An earlier file of that name is whole"
            ) from None

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return self.at_hand.pop(str(path), None) or load_tensors(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


class Saving(RunCallback, Checkpoint):  # which Lightning calls after all other callbacks
    """Writes `checkpoints/last.ckpt` on a timer, after each validation, and whenever the run stops.

    A validation can take minutes, and Lightning cannot resume within one. So the run is also saved one step
    before it, and a signal ends it at once.

    Args:
        minutes: The time between checkpoints, which is the most that a killed run loses.
    """

    def __init__(self, minutes: float = 10.0) -> None:
        if not minutes >= 0:
            raise InputError(f"saving.minutes must be 0 or more, not {minutes}")
        self.minutes = minutes

    @property
    def path(self) -> Path:
        """Where `last.ckpt` goes."""
        return self.folder / LAST

    @property
    def advice(self) -> str:
        """How to resume."""
        return f"Continue with: densecap3d fit --ckpt_path {self.path}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.saved_at, self.signal = time.monotonic(), 0
        self.validating = self.validated = self.within_epoch = self.stop_deferred = False
        if self.writes:
            for leftover in self.path.parent.glob(".*.partial"):  # of a process killed while it wrote
                leftover.unlink()
        handle(self._on_signal)  # Lightning puts the earlier handlers back when fit ends

    def _on_signal(self, number: int, frame: Any) -> None:
        self.signal = number
        if self.validating:
            self._leave_validation()
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
            print("\nSaving after this step. Press Ctrl-C again to leave at once.", file=sys.stderr)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # The last step of an epoch waits for its validation, and half-accumulated gradients cannot be saved.
        self.within_epoch = batch_idx + 1 < trainer.num_training_batches
        stopping = trainer.should_stop or self.stop_deferred
        halfway = self.within_epoch and (batch_idx + 1) % trainer.accumulate_grad_batches != 0
        self.stop_deferred, trainer.should_stop = stopping and halfway, stopping and not halfway
        if self.within_epoch and not halfway:
            if self._at_limit():
                trainer.check_val_every_n_epoch = 2**31  # Lightning would validate half an epoch's weights
            one_step_left = trainer.num_training_batches - (batch_idx + 1) <= trainer.accumulate_grad_batches
            if one_step_left and self.trainer.schedule.epoch_validates():
                self._save_if(True)
            elif (
                self._at_limit() or trainer.world_size == 1 or trainer.global_step % STEPS_BETWEEN_VOTES == 0
            ):
                self._save_if(False)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validating = trainer.state.fn == "fit" and not trainer.sanity_checking
        if self.validating and self.signal:
            self._leave_validation()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validating, self.validated = False, True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.within_epoch:  # Lightning would resume an epoch that a limit cut short as a finished one
            is_last = trainer.current_epoch + 1 >= (trainer.max_epochs or 0)
            one_step_each = trainer.num_training_batches <= trainer.accumulate_grad_batches
            validates_next = one_step_each and not is_last and self.trainer.schedule.epoch_validates()
            self._save_if(self.validated or is_last or validates_next)

    def _leave_validation(self) -> NoReturn:
        self.validating = False  # a second signal must not interrupt the clean-up
        if self.path.exists():
            rank_zero_info(f"The validation is left for the resumed run. {self.advice}")
        raise Stopped(self.signal)

    def _at_limit(self) -> bool:
        return self.trainer.should_stop or self.trainer.global_step == self.trainer.max_steps

    def _save_if(self, due: bool) -> None:
        """Every process reaches this at the same step, and all do what any of them wants."""
        trainer, failure = self.trainer, self.data.loader_failure
        due = (
            due
            or self._at_limit()
            or bool(self.signal or failure)
            or time.monotonic() - self.saved_at >= 60 * self.minutes
        )
        if trainer.fast_dev_run or not trainer.strategy.reduce_boolean_decision(due, all=False):
            return
        trainer.save_checkpoint(self.path, weights_only=False)
        self.saved_at, self.validated = time.monotonic(), False
        numbers, failures = zip(*self.gather([(self.signal, failure)]), strict=True)
        if number := max(numbers):
            rank_zero_info(f"Stopped by {signal.Signals(number).name}. {self.advice}")
            raise SystemExit(128 + number)
        if failure := next(filter(None, failures), None):
            raise InputError(
                f"{failure}. If memory ran out, lower --data.workers. The run is saved. {self.advice}"
            )
