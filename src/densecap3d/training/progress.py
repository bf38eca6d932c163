"""The progress bar: the phase, the epoch within it, and the time left for the whole run."""

import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar


class PhaseProgressBar(TQDMProgressBar):
    """The time left assumes that every scene to come takes as long as those of the present phase."""

    def __init__(self) -> None:
        super().__init__()
        self.phase, self.since, self.scenes = "", 0.0, 0

    def on_train_batch_start(
        self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        schedule = trainer.schedule
        progress = schedule.progress
        if self.phase != progress.phase:
            self.phase, self.since, self.scenes = progress.phase, time.monotonic(), 0
        self.scenes += schedule.phase.batch_size
        title = f"{progress.phase} {progress.epoch + 1}/{schedule.phase.epochs}"
        self.train_progress_bar.set_description(title, refresh=False)
        self.train_progress_bar.total = trainer.num_training_batches  # which a resumed epoch is not told

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = {
            name: value for name, value in super().get_metrics(trainer, pl_module).items() if name != "v_num"
        }
        if trainer.state.fn != "fit" or not self.scenes:
            return metrics
        seconds = (time.monotonic() - self.since) / self.scenes * _scenes_left(trainer)
        return metrics | trainer.steps.shown | {"run left": str(timedelta(seconds=round(seconds)))}  # type: ignore[attr-defined]


def _scenes_left(trainer: Any) -> int:
    schedule, total = trainer.schedule, 0
    for name, epochs in schedule.epochs_left().items():
        phase = schedule.phases[name]
        total += epochs * schedule.steps(phase) * phase.batch_size
    return max(total - schedule.progress.step * schedule.phase.batch_size, 0)
