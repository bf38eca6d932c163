"""The best weights of the present phase."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

if TYPE_CHECKING:
    from densecap3d.training.schedule import Schedule


@contextmanager
def averaged_weights(trainer: Trainer, module: LightningModule) -> Iterator[list[WeightAveraging]]:
    """Within the block, the module holds the weights of any running average, as in a validation."""
    averages = [one for one in trainer.callbacks if isinstance(one, WeightAveraging)]  # type: ignore[attr-defined]
    for average in averages:  # these two hooks swap its weights in and out
        average.on_validation_epoch_start(trainer, module)
    yield averages
    for average in reversed(averages):
        average.on_validation_epoch_end(trainer, module)


class BestWeights:
    """Keeps them in memory, so that `last.ckpt` alone resumes a run, and in `best-<phase>.ckpt`."""

    def __init__(self, schedule: "Schedule") -> None:
        self.schedule = schedule
        self.weights: dict[str, Tensor] = {}
        self.cut: float | None = None  # the objectness cut that goes with them
        self.evidence = ""  # the table of their validation, as text
        self.saving: dict[str, Any] | None = None  # the origin of the weights that are being written

    def origin(self, chosen_by: str) -> dict[str, Any]:
        """Where the present weights stand in the run."""
        progress, trainer = self.schedule.progress, self.schedule.trainer
        epoch = progress.epoch + bool(progress.step and self.schedule.epoch_done)
        return {"phase": progress.phase, "epoch": epoch, "step": trainer.global_step, "chosen_by": chosen_by}

    def judge(self, results: dict[str, Any]) -> None:
        """Keep the present weights if these results are the phase's best. The later of equals wins."""
        progress, score = self.schedule.progress, self.schedule.phase.keep or ""
        progress.last = results | {"checkpoint": self.origin("the latest validated weights")}
        if (results.get(score) or 0) >= (progress.best.get(progress.phase, {}).get(score) or 0):
            latest = self.schedule.folder / "latest.evidence.csv"
            evidence = latest.read_bytes().decode() if self.schedule.writes and latest.exists() else ""
            self.keep(results, f"the highest {score} on the validation scans", evidence)

    def keep(self, results: dict[str, Any], chosen_by: str, evidence: str = "") -> None:
        """Take the present weights as the phase's best."""
        progress = self.schedule.progress
        progress.best[progress.phase] = results | {"checkpoint": self.origin(chosen_by)}
        self.weights, self.evidence = self._copy(), evidence
        self.cut = self.schedule.module.cut
        self._save(progress.phase)

    def save_again(self) -> None:
        """A resumed run's file may be elsewhere, or from after its checkpoint."""
        if self.weights:
            module, present = self.schedule.module, self._copy()
            present_cut, module.cut = module.cut, self.cut
            module.load_state_dict(self.weights)
            self._save(list(self.schedule.progress.best)[-1])
            module.load_state_dict(present)
            module.cut = present_cut

    def start_from_them(self) -> None:
        """Load them for the next phase, into the module and into any running average, which starts anew."""
        trainer, module = self.schedule.trainer, self.schedule.module
        if self.weights:
            with averaged_weights(trainer, module) as averages:
                module.load_state_dict(self.weights)
            for average in averages:
                average._average_model.n_averaged.zero_()  # type: ignore[union-attr]
            module.load_state_dict(self.weights)
            module.cut = self.cut
        self.weights = {}

    def _copy(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.schedule.module.state_dict().items()}

    def _save(self, phase: str) -> None:
        record, name = self.schedule.progress.best[phase]["checkpoint"], f"checkpoints/best-{phase}.ckpt"
        self.saving = {key: value for key, value in record.items() if key != "file"}
        record["file"] = name
        if self.schedule.trainer.checkpoint_callbacks and not self.schedule.trainer.fast_dev_run:
            self.schedule.trainer.save_checkpoint(self.schedule.folder / name, weights_only=True)
        self.saving = None
        if self.schedule.writes:
            self.schedule.trainer.folder.write("results.evidence.csv", self.evidence)
