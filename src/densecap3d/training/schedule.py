"""The callback that takes one `fit` through detection, joint MLE and SCST."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from densecap3d.data.sampling import Epoch
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.training.callback import RunCallback
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.module import run_seed
from densecap3d.training.phases import Phase

CRITERIA = {"detect": "map@0.5", "mle": "cider@0.5", "scst": "cider@0.5"}
PARTS = ("detector", "context", "relations", "prompter", "decoder")


@dataclass
class Progress:
    """Where a run stands: the next step to take, and what each phase has reached."""

    phase: str = "detect"
    epoch: int = 0  # within the phase
    step: int = 0  # within the epoch
    epochs_run: int = 0  # in all phases
    best: dict[str, dict[str, Any]] = field(default_factory=dict)  # phase -> the results of its best weights
    last: dict[str, Any] = field(default_factory=dict)  # the latest results


class Schedule(RunCallback):
    """Owns each phase's data, learning rates, frozen parts and best weights.

    A phase starts with a new optimiser, from the best weights of the phase before.

    Args:
        detect: Trains the detector alone, on all training scans.
        mle: Adds the caption loss, on the described scans.
        scst: Trains on the CIDEr reward.
        weight_decay: For all parameters but scalar gates.
        decoupled: AdamW's decay, or else Adam's L2 penalty.
        clip: The largest norm of the gradient; null for no limit.
        validate_every: Validate at the end of the first epoch past this many steps, and when a phase ends.
        optimizer: Adam, or Muon for the hidden layers' matrices and Adam for the rest.
    """

    def __init__(
        self,
        detect: Phase = Phase(),
        mle: Phase = Phase(),
        scst: Phase = Phase(frozen=("detector", "context")),
        weight_decay: float = 0.1,
        decoupled: bool = True,
        clip: float | None = 0.1,
        validate_every: int = 2000,
        optimizer: Literal["adam", "muon"] = "adam",
    ) -> None:
        self.phases = {"detect": detect, "mle": mle, "scst": scst}
        self.weight_decay, self.decoupled, self.clip = weight_decay, decoupled, clip
        self.validate_every, self.optimizer = validate_every, optimizer
        require_positive(self, "clip", "validate_every")
        if optimizer not in ("adam", "muon"):
            raise InputError(f"the optimizer is adam or muon, not {optimizer!r}")
        if optimizer == "muon" and not decoupled:
            raise InputError("muon has no L2 penalty: set schedule.decoupled to true")
        self.progress = Progress()
        self.best_weights: dict[str, torch.Tensor] = {}  # in the checkpoint, so that it alone resumes a run

    @property
    def active(self) -> list[str]:
        """The phases that have epochs."""
        if names := [name for name, phase in self.phases.items() if phase.epochs]:
            return names
        raise InputError("no phase has any epochs: give a --config, or set --schedule.detect.epochs")

    def state_dict(self) -> dict[str, Any]:
        return {"progress": asdict(self.progress), "best_weights": self.best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.progress, self.best_weights = Progress(**state_dict["progress"]), state_dict["best_weights"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self.module.phases, self.module.optimizer_name = self.active, self.optimizer
            self.evaluation = self.sibling(Evaluation)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, progress = self.module, self.progress
        self._check_phases()
        if module.vocabulary:
            module.data.vocabulary = module.vocabulary
        self._plan()
        later = sum(self.phases[name].epochs for name in self._later_phases())
        end = progress.epochs_run + self._epochs_left() + later
        limit = end if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
        trainer.fit_loop.max_epochs = min(limit, end)
        trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run's file of best weights may be elsewhere, or from after the checkpoint.
        if self.best_weights:
            network, present = self.module.network, self._copy_weights()
            network.load_state_dict(self.best_weights)
            self._save_best(list(self.progress.best)[-1])
            network.load_state_dict(present)
        if self.progress.step:  # Lightning resumes within an epoch without starting it again
            self._enter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.progress.epoch == 0:
            if self.best_weights:
                self.module.network.load_state_dict(self.best_weights)
            self.best_weights = {}
            trainer.optimizers[0].state.clear()
        self._enter()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        progress = self.progress
        epoch = progress.epoch + batch_idx / trainer.num_training_batches
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.phases[progress.phase].rate(group["part"], epoch)
        # Dropout then depends on the step alone, so a resumed run draws what an unbroken one does.
        entropy = np.random.SeedSequence([run_seed(), progress.epochs_run, batch_idx, trainer.global_rank])
        seed = int(entropy.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        progress.step = batch_idx + 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self.progress
        if progress.step >= trainer.num_training_batches:  # and not cut short by a limit of steps or time
            progress.epoch += 1
            progress.step, progress.epochs_run = 0, progress.epochs_run + 1
        if results := self.evaluation.take_results():
            self._judge(results)
        elif not self._epochs_left() and progress.phase not in progress.best:
            self._keep(
                {"checkpoint": self._origin("the last weights of the phase, as nothing was validated")}
            )
        self.module.origin = self._origin("the latest weights")
        self._plan()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the best weights of the last phase, and beside them the final ones and every phase's."""
        best, folder = self.progress.best, self.folder
        for results in best.values():
            if (name := results["checkpoint"].get("file")) and not (folder / name).exists():
                results["checkpoint"]["file"] = None  # it is in the folder that this run was moved from
        final = list(best.values())[-1] if best else {}
        self.evaluation.conclude(final | {"last": self.progress.last, "phases": best})

    def _check_phases(self) -> None:
        if "scst" in self.active and "mle" not in self.active and not self.module.can_caption:
            raise InputError(
                "SCST needs a trained caption head: give the MLE phase epochs, or use --model.init_from"
            )
        parts = [part for part, _ in self.module.network.named_children()]
        for name in self.active:
            if unknown := set(self.phases[name].frozen) - {*PARTS, *parts}:
                raise InputError(
                    f"schedule.{name}.frozen names {', '.join(unknown)}; the parts are {', '.join(parts)}"
                )
            if not any(self._trains(name, part) for part in parts):
                raise InputError(f"schedule.{name}.frozen leaves that phase nothing to train")

    def _trains(self, name: str, part: str) -> bool:
        return part not in self.phases[name].frozen and (name != "detect" or part == "detector")

    def _later_phases(self) -> list[str]:
        names = list(self.phases)
        return [name for name in names[names.index(self.progress.phase) + 1 :] if self.phases[name].epochs]

    def _epochs_left(self) -> int:
        """In the present phase. An epoch that has begun is finished, even if the phase has been shortened."""
        progress = self.progress
        return max(self.phases[progress.phase].epochs - progress.epoch, int(progress.step > 0))

    def _plan(self) -> None:
        """Move on if the phase is over, and tell the data and the trainer about the next epoch."""
        progress = self.progress
        if not self._epochs_left() and (later := self._later_phases()):
            progress.phase, progress.epoch = later[0], 0
        phase, data = self.phases[progress.phase], self.module.data
        captions = 0 if progress.phase == "detect" else phase.captions
        settings = progress.epochs_run, phase.batch_size, phase.augmentation, captions
        steps = data.steps(Epoch(*settings))
        # If a resumed run's batch size has grown past its place in the epoch, Lightning starts that again.
        data.epoch = Epoch(*settings, skip=progress.step if progress.step < steps else 0)
        before, after = (
            epochs * steps // self.validate_every for epochs in (progress.epoch, progress.epoch + 1)
        )
        due = after > before or self._epochs_left() == 1
        self.trainer.check_val_every_n_epoch = 1 if due else 2**31

    def _enter(self) -> None:
        module, name = self.module, self.progress.phase
        module.phase = name
        module.can_caption |= name != "detect"
        for part, layers in module.network.named_children():
            trained = self._trains(name, part)
            layers.train(trained).requires_grad_(trained)
        for group in self.trainer.optimizers[0].param_groups:
            group.update(
                weight_decay=self.weight_decay * group["decays"], decoupled_weight_decay=self.decoupled
            )

    def _judge(self, results: dict[str, Any]) -> None:
        progress, criterion = self.progress, CRITERIA[self.progress.phase]
        progress.last = results | {"checkpoint": self._origin("the latest validated weights")}
        best = progress.best.get(progress.phase, {})
        if (results.get(criterion) or 0) >= (best.get(criterion) or 0):
            self._keep(
                results | {"checkpoint": self._origin(f"the highest {criterion} on the validation scans")}
            )

    def _origin(self, chosen_by: str) -> dict[str, Any]:
        progress = self.progress
        return {
            "phase": progress.phase,
            "epoch": progress.epoch,
            "step": self.trainer.global_step,
            "chosen_by": chosen_by,
        }

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {key: value.to("cpu", copy=True) for key, value in self.module.network.state_dict().items()}

    def _keep(self, results: dict[str, Any]) -> None:
        self.progress.best[self.progress.phase], self.best_weights = results, self._copy_weights()
        self._save_best(self.progress.phase)

    def _save_best(self, phase: str) -> None:
        """Write the network's present weights as the best of that phase."""
        record, name = self.progress.best[phase]["checkpoint"], f"checkpoints/best-{phase}.ckpt"
        self.module.origin = {key: value for key, value in record.items() if key != "file"}
        record["file"] = name
        if not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.trainer.save_checkpoint(self.folder / name, weights_only=True)
        self.module.origin = self._origin("the latest weights")
