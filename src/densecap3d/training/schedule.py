"""The callback that takes one `fit` through its phases: detection, joint MLE, SCST and any others."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from densecap3d.data.sampling import Epoch
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.training.best import BestWeights, averaged_weights
from densecap3d.training.callback import RunCallback, run_seed
from densecap3d.training.monitors import Monitors
from densecap3d.training.parameters import Freezer, check_optimizer, lies_in, make_optimizer, set_decay
from densecap3d.training.phases import OptimizerChoice, Phase
from densecap3d.training.statistics import measure_statistics

OWN_OBJECTIVES = {"detection", "caption", "scst"}


@dataclass
class Progress:
    """Where a run stands: the next step to take, and what each phase has reached."""

    phase: str = ""
    epoch: int = 0  # within the phase
    step: int = 0  # within the epoch
    epochs_run: int = 0  # in all phases
    ended: dict[str, int] = field(default_factory=dict)  # phases that cannot go on, with the epochs they ran
    best: dict[str, dict[str, Any]] = field(default_factory=dict)  # phase -> the results of its best weights
    last: dict[str, Any] = field(default_factory=dict)  # the latest results
    untrained: list[str] = field(
        default_factory=list
    )  # the detector's layers that no earlier phase has taught


class Schedule(RunCallback):
    """Owns each phase's data, objectives, learning rates, frozen parts and best weights.

    A phase starts with a new optimiser, from the best weights of the phase before.

    Args:
        detect: Trains the detector alone, on all training scans.
        mle: Adds the caption loss, on the described scans.
        scst: Trains on the CIDEr reward.
        weight_decay: For all parameters but scalar gates.
        decoupled: AdamW's decay with any optimiser, or else the optimiser's own, which is an L2 penalty.
        clip: The largest norm of the gradient; null for no limit.
        validate_every: Validate at the end of the first epoch past this many steps, and when a phase ends.
        optimizer: adam; muon, for the hidden matrices with Adam for the rest; or an optimiser's class.
        extra: More phases, by name.
        order: All phases' names in their order; by default the extra ones come last.
        norm_batches: Before each validation, measure the statistics of the batch-norm layers that train
            again, on this many training batches. A high learning rate needs that; the papers do without.

    Example:
        >>> schedule = Schedule(detect=Phase(epochs=10, lr=5e-4), mle=Phase(epochs=10, detector_lr=1e-6))
    """

    def __init__(
        self,
        detect: Phase = Phase(),
        mle: Phase = Phase(),
        scst: Phase = Phase(),
        weight_decay: float = 0.1,
        decoupled: bool = True,
        clip: float | None = 0.1,
        validate_every: int = 2000,
        optimizer: OptimizerChoice = "adam",
        extra: dict[str, Phase] | None = None,
        order: Sequence[str] | None = None,
        norm_batches: int = 0,
    ) -> None:
        if norm_batches < 0:
            raise InputError(f"schedule.norm_batches must be 0 or more, not {norm_batches}")
        self.norm_batches = norm_batches
        self.detect, self.mle, self.scst = detect.named("detect"), mle.named("mle"), scst.named("scst")
        self.extra = {name: phase.named(name) for name, phase in (extra or {}).items()}
        self.weight_decay, self.decoupled, self.clip = weight_decay, decoupled, clip
        self.validate_every, self.optimizer, self.order = validate_every, optimizer, order
        require_positive(self, "clip", "validate_every")
        if not weight_decay >= 0:
            raise InputError(f"weight_decay must be 0 or more, not {weight_decay}")
        phases = {"detect": self.detect, "mle": self.mle, "scst": self.scst}
        if unfit := [
            name for name in self.extra if name in (*phases, "val", "lr") or not name.isidentifier()
        ]:
            raise InputError(f"schedule.extra cannot have a phase named {unfit[0]!r}")
        phases |= self.extra
        if sorted(order or phases) != sorted(phases):
            raise InputError(f"schedule.order must name each phase once: {', '.join(phases)}")
        self.phases = {name: phases[name] for name in order or phases}
        for phase in self.phases.values():
            check_optimizer(phase.optimizer or optimizer, decoupled)
        self.progress = Progress(next(iter(self.phases)))
        self.best = BestWeights(self)
        self.entered: str | None = None  # the phase of the latest step; `progress` may have moved on

    @property
    def active(self) -> dict[str, Phase]:
        """The phases that have epochs."""
        if phases := {name: phase for name, phase in self.phases.items() if phase.epochs}:
            return phases
        raise InputError("no phase has any epochs: give a --config, or set --schedule.detect.epochs")

    @property
    def phase(self) -> Phase:
        """The present phase."""
        return self.phases[self.progress.phase]

    @property
    def objectives(self) -> tuple[str, ...]:
        """Those of the present phase."""
        return self.phase.objectives or ()

    def epochs_left(self) -> dict[str, int]:
        """For each phase that has any. An epoch that has begun is finished, even in a shortened phase."""
        progress, names = self.progress, list(self.phases)
        left = {name: self.phases[name].epochs for name in names[names.index(progress.phase) :]}
        left[progress.phase] = max(self.phase.epochs - progress.epoch, int(progress.step > 0))
        return {name: epochs for name, epochs in left.items() if epochs and name not in progress.ended}

    def epoch_of(self, phase: Phase, skip: int = 0) -> Epoch:
        """What the loader is to give in the next epoch, were it one of that phase."""
        captions = phase.captions if phase.reads_captions else 0
        return Epoch(self.progress.epochs_run, phase.batch_size, phase.augmentation, captions, skip)

    def steps(self, phase: Phase) -> int:
        """How many batches an epoch of that phase has, before `limit_train_batches`."""
        return self.data.steps(self.epoch_of(phase))

    def epoch_validates(self) -> bool:
        """Whether the epoch of the next step ends with a validation."""
        progress, steps = self.progress, self.steps(self.phase)
        before = progress.epoch * steps // self.validate_every
        after = (progress.epoch + 1) * steps // self.validate_every
        may_be_last = self.epochs_left().get(progress.phase) == 1 or self.monitors.may_stop()
        return after > before or may_be_last or bool(self.trainer.fast_dev_run)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """The present phase's optimiser, at its peak rates."""
        choice = self.phase.optimizer or self.optimizer
        optimizer = make_optimizer(self.module, choice, self.progress.untrained)
        for group in optimizer.param_groups:
            own = self.phase.detector_lr if _rate_of(group) == "detector" else None
            group["lr"] = self.phase.lr if own is None else own
        return optimizer

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": asdict(self.progress),
            "best_weights": self.best.weights,
            "best_evidence": self.best.evidence,
            "best_cut": self.best.cut,
            "stoppers": self.monitors.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit":
            self.progress, self.best.weights = Progress(**state_dict["progress"]), state_dict["best_weights"]
            self.best.evidence = state_dict.get("best_evidence", "")
            self.best.cut = state_dict.get("best_cut")
            self.monitors.load_state_dict(state_dict.get("stoppers", {}))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            self.monitors.follow_folder(checkpoint["callbacks"], Path(trainer.ckpt_path or "").parent)
            checkpoint["callbacks"].pop("Timer", None)  # `max_time` limits each sitting, not their sum
            progress = checkpoint["callbacks"][self.state_key]["progress"]
            if not progress["epoch"] and not progress["step"]:  # the saved optimiser is the last phase's
                checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.freezer = Freezer(self.module)
        if stage == "fit":
            self.monitors = Monitors(self)
            self._check_phases()
            self._take_untrained_layers()
            if "scst" not in self.module.objective_classes:
                self.module.objectives["scst"] = self.trainer.scst
            for objective in self.module.objectives.values():
                objective.setup(self.data.references("train"))  # type: ignore[operator]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.limit = self.trainer.epoch_limit
        self._plan()
        if not self.epochs_left():  # so Lightning will not start training
            self.best.save_again()
        self.trainer.reload_dataloaders_every_n_epochs = 1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.best.save_again()
        self.entered = None
        if self.progress.step:  # Lightning resumes within an epoch without starting it again
            self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self.progress
        if not progress.epoch and not progress.step:
            self.best.start_from_them()
            self.monitors.reset()
            trainer.strategy.setup_optimizers(trainer)
        if self.entered != progress.phase:
            self._enter()
        self.validates = self.epoch_validates()
        trainer.check_val_every_n_epoch = 1 if self.validates else 2**31

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        progress = self.progress
        epoch = progress.epoch + batch_idx / trainer.num_training_batches
        for group in self.own_groups if not trainer.lr_scheduler_configs else ():
            group["lr"] = self.phase.rate(_rate_of(group), epoch)
        # Dropout then depends on the step alone, so a resumed run draws what an unbroken one does.
        entropy = np.random.SeedSequence([run_seed(), progress.epochs_run, batch_idx, trainer.global_rank])
        seed = int(entropy.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        progress.step = batch_idx + 1

    @property
    def epoch_done(self) -> bool:
        """Whether the epoch's last step is taken, and it was not cut short by a limit of steps or time."""
        return self.progress.step >= self.trainer.num_training_batches

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # Here, and no earlier, because weight averaging has put its weights in place by now.
        if self.norm_batches and batch_idx == 0 and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._measure_statistics()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Here, and no later, because weight averaging has the validated weights in place only until then.
        if trainer.state.fn == "fit" and (results := self.trainer.evaluation.results) and self.epoch_done:
            self.best.judge(results)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self.progress
        if not self.epoch_done:
            return
        progress.epoch, progress.step, progress.epochs_run = progress.epoch + 1, 0, progress.epochs_run + 1
        if progress.phase in self.epochs_left() and self.monitors.stop_phase(self.validates):
            rank_zero_info(f"Early stopping ends {progress.phase} after {progress.epoch} epochs.")
            progress.ended[progress.phase] = progress.epoch
        if progress.phase not in self.epochs_left() and progress.phase not in progress.best:
            with averaged_weights(trainer, pl_module):
                self.best.keep({}, "the last weights of the phase, as nothing was validated")
        self._plan()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.freezer.freeze()
            self.monitors.close()

    @property
    def own_groups(self) -> list[dict[str, Any]]:
        """The optimiser's groups, unless the module made them itself."""
        return [group for group in self.trainer.optimizers[0].param_groups if "part" in group]

    def _measure_statistics(self) -> None:
        frozen = set(self.freezer.layers)
        norms = [one for one in self.module.modules() if hasattr(one, "running_mean") and one not in frozen]
        loader = self.data.train_dataloader()
        draws = replace(loader.plan(), skip=0).batches()[: self.norm_batches]
        batches = (self.trainer.strategy.batch_to_device(loader.batches[one]) for one in draws)
        with self.trainer.precision_plugin.forward_context():
            if norms:
                measure_statistics(norms, lambda batch: self.module.losses(batch, self.objectives), batches)

    def _check_phases(self) -> None:
        module, can_caption = self.module, self.module.can_caption
        known = {*OWN_OBJECTIVES, *module.objective_classes}
        for name, phase in self.active.items():
            setting, objectives = (
                f"schedule.{'extra.' * (name in self.extra)}{name}",
                set(phase.objectives or ()),
            )
            if unknown := objectives - known:
                raise InputError(
                    f"{setting}.objectives names {min(unknown)}; there are {', '.join(sorted(known))}"
                )
            can_caption |= "caption" in objectives
            if "scst" in objectives and not can_caption:
                raise InputError(
                    "SCST needs a trained caption head: give the MLE phase epochs, or use --model.init_from"
                )
            self.freezer.check(phase.frozen or (), f"{setting}.frozen")
            reached = (
                module.named_parameters()
                if phase.reads_captions
                else module.network.detector.named_parameters("detector")
            )
            if objectives <= OWN_OBJECTIVES and not any(
                value.requires_grad and not lies_in(key, phase.frozen or ()) for key, value in reached
            ):
                raise InputError(f"{setting} has nothing to train: see its `frozen`, or set its epochs to 0")
            self.trainer.evaluation.check_score(phase.keep or "", phase.reads_captions, f"{setting}.keep")
        listed = {name for phase in self.phases.values() for name in phase.objectives or ()}
        if unused := module.objective_classes.keys() - listed:
            raise InputError(f"no phase trains on {min(unused)}: list it in, say, schedule.mle.objectives")

    def _take_untrained_layers(self) -> None:
        """Note the layers that the module has no weights for, unless the run is resumed and knows them."""
        layers, self.module.untrained = self.module.untrained, []
        self.progress.untrained += layers
        for layer in set(layers) - {"detector"}:
            if not any(_teaches(phase, layer) for phase in self.active.values()):
                raise InputError(
                    f"the data has classes that are new to {layer}, which no phase trains: give "
                    "schedule.detect epochs, or take the detector out of schedule.mle.frozen"
                )

    def _plan(self) -> None:
        """Move on if the phase is over, and tell the data and the trainer what is left."""
        progress, left = self.progress, self.epochs_left()
        if left and progress.phase not in left:
            progress.ended[progress.phase] = progress.epoch
            if progress.epoch:
                progress.untrained = [name for name in progress.untrained if not _teaches(self.phase, name)]
            progress.phase, progress.epoch = next(iter(left)), 0
        # If a resumed run's batch size has grown past its place in the epoch, Lightning starts that again.
        within = progress.step < self.steps(self.phase)
        self.data.epoch = self.epoch_of(self.phase, progress.step if within else 0)
        end = progress.epochs_run + sum(left.values())
        self.trainer.fit_loop.max_epochs = end if self.limit is None else min(self.limit, end)

    def _enter(self) -> None:
        trainer, self.entered = self.trainer, self.progress.phase
        self.module.can_caption |= "caption" in self.objectives
        self.freezer.freeze(self.phase.frozen or ())
        self.monitors.enter()
        for group in self.own_groups:
            set_decay(group, self.weight_decay, self.decoupled)
        slowed = self.phase.detector_lr is not None
        if slowed and any(_teaches(self.phase, name) for name in self.progress.untrained):
            rank_zero_info(f"In {self.entered}, the detector's untrained layers follow lr, not detector_lr.")
        if trainer.lr_scheduler_configs or not self.own_groups:
            rank_zero_info(
                f"The rates of {self.entered} follow the module's configure_optimizers, not the schedule."
            )


def _rate_of(group: dict[str, Any]) -> str:
    """The part whose rate an optimiser's group follows. A detector's own rate is too low for new layers."""
    return "untrained" if group.get("untrained") else group["part"]


def _teaches(phase: Phase, layer: str) -> bool:
    return phase.objectives != ("scst",) and not lies_in(layer, phase.frozen or ())
