"""Lightning's options and stock callbacks: our defaults, and those that our own settings replace."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.plugins import Precision

from densecap3d.ops.devices import check_gpu_is_seen
from densecap3d.ops.precision import half_type
from densecap3d.structures.errors import InputError

DEFAULTS: dict[str, Any] = {
    "default_root_dir": "runs",
    "devices": 1,  # more would multiply the batch
    "max_epochs": -1,  # the schedule's
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,  # the data module shares out the scenes itself
}

REPLACED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "gradient_clip_val": ((), "set schedule.clip"),
    "gradient_clip_algorithm": (("norm",), "schedule.clip limits the norm"),
    "val_check_interval": ((), "set schedule.validate_every"),
    "check_val_every_n_epoch": ((1,), "set schedule.validate_every"),
    "min_epochs": ((), "set schedule.<phase>.epochs, and EarlyStopping's patience"),
    "min_steps": ((), "set schedule.<phase>.epochs, and EarlyStopping's patience"),
    "reload_dataloaders_every_n_epochs": ((0, 1), "each epoch's data follows schedule.<phase>"),
    "barebones": ((False,), "turn off trainer.logger, enable_checkpointing and enable_progress_bar"),
    "model_registry": ((), "a run's checkpoints stay in its folder, under trainer.default_root_dir"),
}
"""For each, the values that are honoured, and what to do in place of the others."""

REPLACED_CALLBACKS: dict[type[Callback], str] = {
    callbacks.BaseFinetuning: "set schedule.<phase>.frozen",
    callbacks.BatchSizeFinder: "set schedule.<phase>.batch_size",
    callbacks.LearningRateFinder: "sweep schedule.<phase>.lr",
    callbacks.StochasticWeightAveraging: "use WeightAveraging, with the rates of schedule.<phase>",
    callbacks.OnExceptionCheckpoint: "last.ckpt is saved whenever a run stops, and every saving.minutes",
    callbacks.ModelPruning: "its checkpoints could not be read; shrink model.network",
}
PRECISIONS = {None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def resolve(given: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's options with our defaults; or an error for one that a run would not honour."""
    options = DEFAULTS | {name: value for name, value in given.items() if value is not None}
    if options["devices"] == "auto":  # all GPUs are -1
        options["devices"] = 1
    for name, (honoured, remedy) in REPLACED_OPTIONS.items():
        if name in options and options[name] not in honoured:
            raise InputError(f"trainer.{name} is not used: {remedy}")
    accelerator = options.get("accelerator", "auto")
    if accelerator in ("auto", "gpu", "cuda"):
        check_gpu_is_seen()
    if accelerator == "auto":  # never Apple's MPS, which has no point operations
        accelerator = options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = accelerator in ("gpu", "cuda") and torch.cuda.is_available()
    has_plugin = any(isinstance(one, Precision) for one in listed(options.get("plugins")))
    if "precision" not in options and not has_plugin:
        options["precision"] = PRECISIONS[_half_type_of_gpu(options) if on_gpu else None]
    if str(options.get("precision", "32")).removesuffix("-mixed") not in ("32", "32-true", "16", "bf16"):
        raise InputError(
            f"precision {options['precision']} would not leave geometry in float32: use a mixed one"
        )
    if options.get("accumulate_grad_batches", 1) < 1:
        raise InputError("trainer.accumulate_grad_batches must be 1 or more")
    return options


def _half_type_of_gpu(options: dict[str, Any]) -> torch.dtype | None:
    """Asking starts CUDA, after which a notebook could not fork its workers. So for them, a child asks."""
    gpu = torch.device("cuda")
    if not _forks_workers(options) or sys.platform != "linux" or torch.cuda.is_initialized():
        return half_type(gpu)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(half_type, gpu).result()


def _forks_workers(options: dict[str, Any]) -> bool:
    """Whether Lightning will fork, as it does when asked to, and for several devices in a notebook."""
    strategy = options.get("strategy", "auto")
    if strategy == "auto":
        interactive = hasattr(sys, "ps1") or bool(sys.flags.interactive)
        return interactive and options["devices"] != 1
    return isinstance(strategy, str) and strategy.startswith(("ddp_fork", "ddp_notebook"))


def check_callback(callback: Callback) -> None:
    """Refuse a stock callback that would fight the schedule."""
    for kind, remedy in REPLACED_CALLBACKS.items():
        if isinstance(callback, kind):
            raise InputError(f"{type(callback).__name__} is not used: {remedy}")
    if isinstance(callback, callbacks.ModelCheckpoint) and callback.save_last and callback.dirpath is None:
        raise InputError(
            "ModelCheckpoint's save_last is not used: see saving.minutes for the run's own last.ckpt"
        )


def listed(value: Any) -> list[Any]:
    """An option that takes one object or several, as a list."""
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, True, False) else [value]
