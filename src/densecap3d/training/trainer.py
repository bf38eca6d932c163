"""A Lightning Trainer with the callbacks and defaults that our modules need."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.formats.tensors import check_archive
from densecap3d.objectives import SelfCritical
from densecap3d.ops.devices import check_kernels
from densecap3d.structures.errors import InputError
from densecap3d.structures.signals import stopping_at_once
from densecap3d.training import weights
from densecap3d.training.callback import RunCallback
from densecap3d.training.compilation import Compilation
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.folder import LAST, RunFolder, folder_with_id, home_of, newest_checkpoint
from densecap3d.training.module import CaptioningModule
from densecap3d.training.options import check_callback, listed, resolve
from densecap3d.training.preparation import Preparation
from densecap3d.training.progress import PhaseProgressBar
from densecap3d.training.record import Record
from densecap3d.training.saving import AtomicCheckpointIO, Saving
from densecap3d.training.schedule import Progress, Schedule
from densecap3d.training.steps import StepMonitor
from densecap3d.training.stopping import Stopping
from densecap3d.training.submission import Submission
from densecap3d.training.tracking import Tracking

# Lightning's advice where our callbacks and data module have seen to the matter.
SETTLED = (
    r"The number of training batches .* is smaller than the logging interval",
    r"You're resuming from a checkpoint that ended before the epoch ended",
    r"Found \d+ module\(s\) in eval mode at the start of training",
    r"Precision .* is not supported by the model summary",
    r"Be aware that when using `ckpt_path`, callbacks used to create the checkpoint",
    r"Checkpoint directory .* exists and is not empty",
    r"It is recommended to use `self.log\('\w+/\w+', ..., sync_dist=True\)`",
    r".*isinstance\(treespec, LeafSpec\)",
)


class CaptionTrainer(Trainer):
    """Trains a `CaptioningModule` on a `ScanDataModule`. Each command gets a folder of its own.

    Args:
        schedule: The phases.
        evaluation: How validation is scored.
        scst: The objective of that name.
        saving: When `last.ckpt` is written.
        wandb: Logging to Weights & Biases.
        compile: Whether the step is compiled.
        config: The command line's settings, for the run's `config.yaml`.
        **options: Lightning's. Callbacks and loggers add to ours.

    Example:
        >>> trainer = make_trainer(Schedule(detect=Phase(epochs=10)), default_root_dir="runs")
        >>> trainer.fit(BiCAModule(), datamodule=ScanDataModule("data/scannet", "data/scanrefer"))
    """

    # Lightning sets these without declaring them.
    datamodule: ScanDataModule
    callbacks: list[Any]
    fast_dev_run: int
    log_every_n_steps: int
    reload_dataloaders_every_n_epochs: int

    def __init__(
        self,
        schedule: Schedule | None = None,
        evaluation: Evaluation | None = None,
        scst: SelfCritical | None = None,
        saving: Saving | None = None,
        wandb: Tracking | None = None,
        compile: Compilation | None = None,
        *,
        config: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        for message in SETTLED:
            warnings.filterwarnings("ignore", message)
        logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advert)
        self.options, options = options, resolve(options)
        self.schedule, self.evaluation = schedule or Schedule(), evaluation or Evaluation()
        self.scst, self.saving, self.compilation = (
            scst or SelfCritical(),
            saving or Saving(),
            compile or Compilation(),
        )
        self.folder = RunFolder(Path(options["default_root_dir"]), metrics=options.get("logger") is not False)
        self.record, self.steps = Record(self.folder, config), StepMonitor(self.schedule.clip)
        self.epoch_limit: int | None = None if options["max_epochs"] == -1 else options["max_epochs"]
        self.checkpoint: Checkpoint | None = None  # the present command's `ckpt_path`

        self.added_callbacks = listed(options.get("callbacks"))
        for callback in self.added_callbacks:
            check_callback(callback)
        # In this order: each reads what those before it have set up, or have just computed.
        ours = [
            Stopping(),
            _Hardware(),
            self.record,
            Preparation(),
            self.evaluation,
            self.steps,
            self.schedule,
        ]
        callbacks = [*ours, self.compilation, Submission(), wandb or Tracking(), *self.added_callbacks]
        if options.get("enable_progress_bar", True) and not any(
            isinstance(one, ProgressBar) for one in callbacks
        ):
            callbacks.append(PhaseProgressBar())
        plugins = listed(options.get("plugins"))
        if not any(isinstance(one, CheckpointIO) for one in plugins) and isinstance(
            options.get("strategy", ""), str
        ):
            plugins.append(AtomicCheckpointIO())
        options["callbacks"] = callbacks + [self.saving] * options.get("enable_checkpointing", True)
        options["plugins"], options["logger"] = plugins, [self.folder, *listed(options.get("logger"))]
        super().__init__(**options)
        if self.fast_dev_run:
            self.epoch_limit = 1

    @property
    def default_root_dir(self) -> str:
        """The run's own folder, so that Lightning neither writes beside it nor resumes from there."""
        return self.folder.save_dir

    def fit(self, model: LightningModule, *args: Any, ckpt_path: Any = None, **kwargs: Any) -> None:
        """Run the phases; with `ckpt_path`, from where that `last.ckpt` stood.

        For "last", that is the newest run under the root, and if there is none, a new one starts.
        """
        self._command(super().fit, ckpt_path, model, *args, **kwargs)
        if self.is_global_zero and self.record.home is None and isinstance(model, CaptioningModule):
            self._take_over_from_workers(model)

    def validate(self, *args: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
        """Score a model, or the weights in `ckpt_path`, on the validation scans."""
        return self._command(super().validate, ckpt_path, *args, **kwargs)

    def test(self, *args: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
        """`validate`, under the prefix `test/`."""
        return self._command(super().test, ckpt_path, *args, **kwargs)

    def predict(self, *args: Any, ckpt_path: Any = None, **kwargs: Any) -> Any:
        """Write the online benchmark's submission."""
        return self._command(super().predict, ckpt_path, *args, **kwargs)

    def _command(self, command: Callable[..., Any], ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        with stopping_at_once():
            return command(*args, ckpt_path=self._read(ckpt_path, command.__name__), **kwargs)

    def _take_over_from_workers(self, model: CaptioningModule) -> None:
        """In a notebook, forked processes build and train the network, and this one has yet to see it."""
        home = folder_with_id(self.folder.root, self.record.id)
        if home is None and self.checkpoint:
            home = home_of(self.checkpoint)
        if home and (home / LAST).is_file():
            last = Checkpoint.read(home / LAST)
            weights.restore(model, last, whole=True)
            self.schedule.progress = Progress(**last.content["callbacks"]["Schedule"]["progress"])
            self.record.home = self.folder.path = home

    def _read(self, path: Any, command: str) -> Any:
        """Lightning reads a checkpoint after its setup, but the network cannot be built without it."""
        home, best = self.record.home, self.schedule.progress.best
        if path == "last":
            path = home / LAST if home else newest_checkpoint(self.folder.root, command)
        elif path == "best" and home and best:
            path = home / "checkpoints" / f"best-{list(best)[-1]}.ckpt"
        if path is None or isinstance(path, Checkpoint):
            self.checkpoint = path
        else:
            if not isinstance(self.strategy.checkpoint_io, AtomicCheckpointIO):
                check_archive(Path(path))
            self.checkpoint = Checkpoint.of(
                self.strategy.checkpoint_io.load_checkpoint(path, weights_only=True), Path(path)
            )
        if self.checkpoint and isinstance(io := self.strategy.checkpoint_io, AtomicCheckpointIO):
            io.at_hand = {str(self.checkpoint.path): self.checkpoint.content}
        return self.checkpoint and self.checkpoint.path


make_trainer = CaptionTrainer


class _Hardware(RunCallback):
    """Refuses what cannot run here, and fits Lightning's distributed training to the phases."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        strategy, device = trainer.strategy, trainer.strategy.root_device
        if device.type not in ("cpu", "cuda") or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
            raise InputError("trainer.accelerator must be cpu or cuda, and trainer.strategy auto or ddp")
        if device.type == "cuda":
            check_kernels(device)
        elif trainer.world_size > 1 and self.trainer.options.get("sync_batchnorm"):
            raise InputError(
                "trainer.sync_batchnorm needs GPUs: PyTorch has none for trainer.accelerator cpu"
            )
        if isinstance(strategy, DDPStrategy):
            strategy._ddp_kwargs["find_unused_parameters"] = True  # a phase leaves parts unused
            # `Saving` handles SIGTERM. Lightning's own check makes every step wait for the GPU.
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # type: ignore[method-assign]


def _nothing() -> None:
    """Takes the place of a hook."""


def _is_no_advert(record: logging.LogRecord) -> bool:
    return "litlogger" not in record.getMessage()
