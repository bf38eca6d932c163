"""What a GPU's step costs the host, counted without a GPU: `make bench ARGS="--only counts"`.

The networks have the papers' layers, on few points and narrow tensors, which changes no count. They take
the GPU's branches under CUDA's autocast rules.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from benchmarks.emulation import as_on_a_gpu
from lightning.pytorch import Callback
from torch._dynamo import register_backend
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from densecap3d.cli.trainer import parse
from densecap3d.data.dataset import BatchDataset
from densecap3d.data.rooms.write import write_rooms
from densecap3d.ops import assignment, numba_backend

NARROW = {
    "bica": {
        "detector": "{width: 32, token_widths: [8, 16], encoder_hidden: 8, decoder_hidden: 8}",
        **dict.fromkeys(
            ("detector.tokens.centers", "detector.interim.centers", "context_queries.centers"), 48
        ),
        **{"detector.queries.centers": 16, "local_tokens": 8, "caption_hidden": 8},
    },
    "spacap3d": {
        **dict.fromkeys(
            (f"detector.{name}.centers" for name in ("level1", "level2", "level3", "level4", "proposals")), 24
        ),
        **{"detector.width": 16, "hidden": 8},
    },
}
NO_KERNEL = (
    "empty",
    "_unsafe_view",
    "lift_fresh",
    "scalar_tensor",
    "new_empty",
    "profiler",
    "_record_function",
)
HOST_READS = ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero")


class Operations(TorchDispatchMode, Callback):
    """Counts what each phase's last step asks of a device in its forward and backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.phases: dict[str, Counter[str]] = {}
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if not function.is_view and not name.startswith(NO_KERNEL):
            self.counts["host reads" if name in HOST_READS else name] += 1
        return function(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.counts = self.phases[module.phase] = Counter()
        self.__enter__()

    def on_after_backward(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    @contextmanager
    def as_one(self, owner: Any, name: str, label: str) -> Iterator[None]:
        """Count each call of a function as one, whatever a CPU does within it."""
        function = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.counts[label] += 1
            with _disable_current_modes():
                return function(*args, **kwargs)

        with patch.object(owner, name, counted):
            yield


def fit(model: str, rooms: Path, folder: Path, *flags: str, callback: Callback | None = None) -> None:
    args = [
        f"--config={model}",
        "--model.points=256",
        *(f"--model.network.{k}={v}" for k, v in NARROW[model].items()),
    ]
    args += [
        f"--data.scans={rooms / 'scannet'}",
        f"--data.annotations={rooms / 'scanrefer'}",
        "--data.workers=0",
    ]
    args += [
        f"--data.cache={folder / 'cache'}",
        f"--trainer.default_root_dir={folder}",
        "--trainer.accelerator=cpu",
    ]
    args += [f"--trainer.enable_{name}=false" for name in ("progress_bar", "model_summary", "checkpointing")]
    args += ["--trainer.limit_val_batches=0", "--trainer.precision=bf16-mixed", "--evaluation.meteor=false"]
    cli = parse(
        "fit", [*args, *(f"--schedule.{name}.epochs=1" for name in ("detect", "mle", "scst")), *flags]
    )
    cli.trainer.callbacks += filter(None, [callback])
    with as_on_a_gpu():
        cli.trainer.fit(cli.model, datamodule=cli.datamodule)


def eager_operations(model: str, rooms: Path, folder: Path) -> dict[str, Counter[str]]:
    """By phase, each operation's count. SCST's is its most: untrained captions do not end."""
    operations = Operations()
    with (
        operations.as_one(numba_backend, "farthest_point_sample", "point operations"),
        operations.as_one(numba_backend, "ball_query", "point operations"),
        operations.as_one(assignment, "_solve", "point operations"),
    ):
        fit(model, rooms, folder, "--trainer.limit_train_batches=2", callback=operations)
    return operations.phases


class Compilations(Callback):
    """Notes the steps of each phase in which anything is compiled."""

    def __init__(self) -> None:
        self.steps: dict[str, set[int]] = defaultdict(set)
        self.backend = f"counted_{id(self)}"
        register_backend(partial(self._compile), self.backend)

    def _compile(self, graph: Any, inputs: Any) -> Any:
        self.steps[self.module.phase].add(self.trainer.global_step)
        return graph

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module = trainer, module


def batches_thrown_away(rooms: Path, folder: Path) -> int:
    """How many more batches a worker builds in two epochs than are trained on."""
    build, log = BatchDataset.__getitem__, folder / "built"

    def noted(self: BatchDataset, draws: Any) -> Any:
        with log.open("a") as file:
            file.write(".")
        return build(self, draws)

    flags = (
        "--data.workers=1",
        "--schedule.detect.epochs=2",
        "--schedule.mle.epochs=0",
        "--schedule.scst.epochs=0",
    )
    used: list[int] = []
    hook = type("Steps", (Callback,), {"on_train_batch_start": lambda *_: used.append(1)})()
    with patch.object(BatchDataset, "__getitem__", noted):
        fit("spacap3d", rooms, folder, *flags, "--schedule.detect.batch_size=2", callback=hook)
    return len(log.read_text()) - len(used)


def rows(folder: Path) -> Iterator[tuple[str, int]]:
    """Each count, with its name."""
    logging.disable(logging.INFO)
    write_rooms(rooms := folder / "rooms", 24)
    for model in NARROW:
        for phase, counts in eager_operations(model, rooms, folder).items():
            yield f"{model} {phase}: eager operations", counts.total() - counts["host reads"]
            yield f"{model} {phase}: host reads", counts["host reads"]
        compilations = Compilations()
        epochs = (f"--schedule.{name}.epochs=3" for name in ("detect", "mle", "scst"))
        flags = "--config=compile", f"--compile.backend={compilations.backend}", *epochs
        fit(model, rooms, folder, *flags, callback=compilations)
        torch.compiler.reset()
        for phase, steps in compilations.steps.items():
            yield f"{model} {phase}: steps that compile", len(steps)
    yield "batches built and thrown away in two epochs", batches_thrown_away(rooms, folder)
