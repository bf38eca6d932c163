"""The jobs of `make gpu-check`. Each runs in a process of its own, and yields named figures."""

import time
from collections.abc import Iterator
from itertools import cycle, islice
from math import ceil
from pathlib import Path
from typing import Any

import pytest
import torch
from benchmarks.jobs import PHASES, Setting, now, pretend_trained
from lightning.pytorch import Callback

from densecap3d.data.rooms.write import write_rooms
from densecap3d.training.preparation import open_training_data

Figures = Iterator[tuple[str, float]]

MODES = {
    "eager": ["--compile.enabled=false"],
    "replayed": ["--compile.enabled=true", "--compile.backend=eager"],
    "compiled": ["--compile.enabled=true"],
}
"""The ways to run a step: as it is, as CUDA graphs, and as CUDA graphs of compiled layers."""
EPOCH_SCANS = {"detect": 1201, "mle": 562, "scst": 200}
"""The scans of a timed epoch: ScanRefer's, and fewer for SCST, whose steps take only two."""
VALIDATION_SCANS = 141
TRAINED_EPOCHS = {"detect": 10, "mle": 4, "scst": 1}
PROFILED_STEPS = 3


def prepare(setting: Setting, generate: bool) -> Figures:
    """Fill the cache, with generated rooms if no scans are given."""
    if generate:
        small = setting.size == "small"
        write_rooms(setting.scans.parent, 16 if small else 64, points=4000 if small else 50_000)
    cli = setting.cli("bica")
    open_training_data(cli.model, cli.datamodule, [False, True])
    yield "training scans", len(cli.datamodule.scene_ids("train", described=False))


def tests(path: Path) -> Figures:
    """Run a file's GPU tests."""
    if pytest.main(["-q", "-m", "gpu", "-p", "no:cacheprovider", str(path)]):
        raise SystemExit(1)
    yield from ()


def learn(setting: Setting, precision: str) -> Figures:
    """The scores of the demo's model after a short training on generated rooms."""
    rooms = setting.folder / f"rooms {precision}"
    write_rooms(rooms, 16 if setting.size == "small" else 300)
    cli = setting.cli(
        "bica-demo",
        f"--data.scans={rooms / 'scannet'}",
        f"--data.annotations={rooms / 'scanrefer'}",
        "--data.workers=1",
        "--schedule.mle.epochs=2",
        "--schedule.scst.epochs=0",
        "--evaluation.examples=0",
        "--compile.enabled=false",
        f"--trainer.precision={'null' if precision == 'auto' else precision}",
    )
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    for name in ("map@0.5", "cider@0.5"):
        yield name, cli.trainer.evaluation.results[name]


class EpochClock(Callback):
    """Times a first epoch, which compiles, and a second as a whole. It then profiles a few more steps.

    Nothing waits for the GPU within an epoch, so the host runs ahead of it as it does in training.
    """

    def __init__(self, profile: Path) -> None:
        self.profile = profile
        self.profiler = torch.profiler.profile()
        self.marks: list[float] = []  # the start, and the end of each epoch

    def on_train_start(self, *_: Any) -> None:
        self.marks.append(now())

    def on_train_epoch_end(self, *_: Any) -> None:
        self.marks.append(now())

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if trainer.current_epoch == 2 and index == 0:
            self.profiler.start()
        trainer.should_stop = trainer.current_epoch == 2 and index + 1 == PROFILED_STEPS

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.profiler.stop()
        table = self.profiler.key_averages().table(f"self_{module.device.type}_time_total", row_limit=60)
        self.profile.write_text(table)


def _one_phase(setting: Setting, model: str, phase: str, mode: str, *flags: str) -> Any:
    """The command line of a run that has only this phase, for 3 epochs, and no validation."""
    epochs = [f"--schedule.{name}.epochs={3 * (name == phase)}" for name in PHASES]
    cli = setting.cli(
        model,
        *epochs,
        *MODES[mode],
        "--trainer.limit_val_batches=0",
        "--trainer.enable_checkpointing=false",
        *flags,
    )
    if phase == "scst":
        pretend_trained(cli)
    return cli


def compile_phase(setting: Setting, model: str, phase: str) -> Figures:
    """Take a phase's first step, which leaves its kernels in the compiler's cache for the timed run."""
    cli = _one_phase(setting, model, phase, "compiled", "--trainer.max_steps=1", "--data.workers=0")
    start = time.monotonic()
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    yield "seconds", time.monotonic() - start


def time_phase(setting: Setting, model: str, phase: str, mode: str) -> Figures:
    """The mean step of a whole epoch, data loading included, and the peak memory."""
    cli = _one_phase(setting, model, phase, mode)
    scans = EPOCH_SCANS[phase] if setting.device == "cuda" else 25
    listed = cli.datamodule.scene_ids
    cli.datamodule.scene_ids = lambda split, described: list(islice(cycle(listed(split, described)), scans))
    clock = EpochClock(setting.folder / f"profile {model} {phase} {mode}.txt")
    cli.trainer.callbacks.append(clock)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    start, first, second = clock.marks[:3]
    steps = ceil(scans / cli.config[f"schedule.{phase}.batch_size"])
    yield "ms", 1000 * (second - first) / steps
    yield "first epoch s", first - start
    if setting.device == "cuda":
        yield "GiB", torch.cuda.max_memory_reserved() / 2**30


class ValidationClock(Callback):
    """The seconds that the latest validation took for each scan."""

    def on_validation_start(self, *_: Any) -> None:
        self.start = now()
        self.scans = 0

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self.scans += len(batch.scene_ids)

    def on_validation_end(self, *_: Any) -> None:
        self.seconds_per_scan = (now() - self.start) / self.scans


def train(setting: Setting) -> Figures:
    """Take `bica.yaml` through a few epochs of each phase, and time its last validation."""
    epochs = (f"--schedule.{name}.epochs={count}" for name, count in TRAINED_EPOCHS.items())
    cli = setting.cli("bica", *epochs, "--config=compile")
    clock = ValidationClock()
    cli.trainer.callbacks.insert(0, clock)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    for name in ("map@0.25", "cider@0.25"):
        yield name, cli.trainer.evaluation.results[name]
    yield f"s to validate {VALIDATION_SCANS} scans", clock.seconds_per_scan * VALIDATION_SCANS
