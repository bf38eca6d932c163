"""The callback that speeds the training step up, with `torch.compile` and CUDA graphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from densecap3d.models.attention import Block
from densecap3d.models.pointnet import SetAbstraction
from densecap3d.models.pretrained import PretrainedCaptioner
from densecap3d.ops import shapes
from densecap3d.ops.backends import backend_name
from densecap3d.structures.batch import Batch
from densecap3d.training.callback import RunCallback
from densecap3d.training.graphs import GraphedStep
from densecap3d.training.module import Losses

COMPILED_PARTS = ("detector", "context")
"""The parts whose shapes do not follow the number of captions."""
COMPILED_LAYERS = (SetAbstraction, Block)
"""Layers of one kind and shape share their compiled code."""
MOST_VARIANTS = 64
"""How often one kind of layer may be compiled: for each shape, in training and frozen."""


class Compilation(RunCallback):
    """Compiles the layers whose shapes are fixed, and replays the whole step as CUDA graphs.

    Args:
        enabled: `--config compile.yaml` turns it on.
        backend: Any of `torch.compile`'s.
        cuda_graphs: Replay the step. That takes one GPU, no accumulated gradients and no language model.
    """

    def __init__(self, enabled: bool = False, backend: str = "inductor", cuda_graphs: bool = True) -> None:
        self.enabled = enabled
        self.backend = backend
        self.cuda_graphs = cuda_graphs
        self.undo = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.enabled:
            return
        module = self.module
        self.compiled = {
            layer: torch.compile(layer.forward, backend=self.backend, dynamic=False)
            for name, layer in module.network.named_modules()
            if isinstance(layer, COMPILED_LAYERS) and name.partition(".")[0] in COMPILED_PARTS
        }
        self.replays = self.cuda_graphs and self._can_replay()
        self.graphs: dict[str | None, GraphedStep] = {}  # of the present phase
        self.eager_losses = module.step_losses
        self.undo.enter_context(torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS))
        self.undo.enter_context(_replaced("step_losses", {module: self._step_losses}))
        self.undo.callback(self.graphs.clear)
        self.undo.callback(setattr, shapes, "FIXED_EVERYWHERE", shapes.FIXED_EVERYWHERE)
        shapes.FIXED_EVERYWHERE = True  # or a CPU would compile again for each shape of mask

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.undo.close()

    def _can_replay(self) -> bool:
        """Other back ends and processes, noise on given boxes, and language models all need the host."""
        trainer, module = self.trainer, self.module
        return (
            backend_name(module.device) == "triton"
            and trainer.world_size == 1
            and trainer.accumulate_grad_batches == 1
            and not module.network.needs_boxes
            and not any(isinstance(layer, PretrainedCaptioner) for layer in module.modules())
        )

    def _step_losses(self, batch: Batch, objectives: Sequence[str]) -> Losses:
        if not self.replays:
            return self._compiled_losses(batch, objectives)
        if self.module.phase not in self.graphs:
            self.graphs.clear()
            step = partial(self._compiled_losses, objectives=objectives)
            trained = [value for value in self.module.parameters() if value.requires_grad]
            self.graphs[self.module.phase] = GraphedStep(
                step, trained, partial(self._before_replay, objectives)
            )
        return Losses(*self.graphs[self.module.phase](batch))

    def _before_replay(self, objectives: Sequence[str], batch: Batch) -> None:
        for name, objective in self.module.objectives.items():
            if name in objectives:
                objective.before_replay(batch)  # type: ignore[operator]

    def _compiled_losses(self, batch: Batch, objectives: Sequence[str]) -> Losses:
        """An epoch's short last batch is not worth compiling again, so it keeps the eager layers."""
        is_full = len(batch.scene_ids) == self.trainer.schedule.phase.batch_size
        with _replaced("forward", self.compiled if is_full else {}):
            return self.eager_losses(batch, objectives)


@contextmanager
def _replaced(method: str, replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each of some modules another method of that name, for a while."""
    for module, replacement in replacements.items():
        setattr(module, method, replacement)
    try:
        yield
    finally:
        for module in replacements:
            delattr(module, method)
