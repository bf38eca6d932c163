"""A Lightning Trainer with the callbacks and defaults that our modules need."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from densecap3d.structures.errors import InputError
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.folder import RunFolder
from densecap3d.training.monitor import StepMonitor
from densecap3d.training.saving import Saving
from densecap3d.training.schedule import Schedule
from densecap3d.training.scst import SelfCritical
from densecap3d.training.submission import Submission
from densecap3d.training.tracking import Tracking

DEFAULTS: dict[str, Any] = {
    "default_root_dir": "runs",
    "max_epochs": -1,  # the schedule's
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,  # the data module shares out the scenes itself
}

# Lightning's options that the schedule has its own setting for.
REPLACED = {"gradient_clip_val": "clip", "val_check_interval": "validate_every"}

# Lightning's advice where our callbacks and data module have seen to the matter.
SETTLED = (
    r"The '\w+_dataloader' does not have many workers",
    r"The number of training batches .* is smaller than the logging interval",
    r"You're resuming from a checkpoint that ended before the epoch ended",
    r"Found \d+ module\(s\) in eval mode at the start of training",
    r"Precision .* is not supported by the model summary",
    r".*isinstance\(treespec, LeafSpec\)",
)


def device_precision(accelerator: Any = "auto") -> str:
    """bf16 on a GPU that has it, fp16 on an older one, and float32 on a CPU."""
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def make_trainer(
    schedule: Schedule | None = None,
    evaluation: Evaluation | None = None,
    scst: SelfCritical | None = None,
    saving: Saving | None = None,
    wandb: Tracking | None = None,
    *,
    folder: RunFolder | None = None,
    **options: Any,
) -> Trainer:
    """The trainer behind the command line. `options` are Lightning's; callbacks and loggers add to ours."""
    for message in SETTLED:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advert)
    options = DEFAULTS | {name: value for name, value in options.items() if value is not None}
    if options.get("accelerator", "auto") == "auto" and not torch.cuda.is_available():
        options["accelerator"] = "cpu"  # and not Apple's MPS, which has no point operations
    options.setdefault("precision", device_precision(options.get("accelerator", "auto")))
    _check(options)
    schedule = schedule or Schedule()
    ours = (
        evaluation or Evaluation(),
        scst or SelfCritical(),
        schedule,
        StepMonitor(schedule.clip),
        Submission(),
        wandb or Tracking(),
    )
    options["callbacks"] = [*ours, *_listed(options.get("callbacks"), Callback)]
    if options.get("enable_checkpointing", True):
        options["callbacks"].append(saving or Saving())
    folder = folder or RunFolder(Path(options["default_root_dir"]))
    options["logger"] = [folder, *_listed(options.get("logger"), Logger)]
    return Trainer(**options)


def _check(options: dict[str, Any]) -> None:
    for name, ours in REPLACED.items():
        if name in options:
            raise InputError(f"trainer.{name} is not used: set schedule.{ours}")
    if str(options["precision"]) in ("bf16-true", "16-true", "64-true", "64"):
        raise InputError(
            f"precision {options['precision']} would not leave geometry in float32: use a mixed one"
        )
    if options.get("accumulate_grad_batches", 1) < 1:
        raise InputError("trainer.accumulate_grad_batches must be 1 or more")


def _is_no_advert(record: logging.LogRecord) -> bool:
    return "litlogger" not in record.getMessage()


def _listed(value: Any, kind: type) -> list[Any]:
    return [value] if isinstance(value, kind) else list(value) if isinstance(value, Iterable) else []
