"""The callback that compiles the training step."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from densecap3d.models.search import advance
from densecap3d.ops import shapes
from densecap3d.structures.batch import Batch
from densecap3d.training.callback import RunCallback

CAPTION_FIELDS = ("caption_words", "caption_scene", "caption_box", "caption_mask")
BOX_FIELDS = ("center", "size", "label", "box_mask", "rest_center", "rest_size")


class Compilation(RunCallback):
    """Hands the losses, and each step of SCST's search, to `torch.compile`.

    Args:
        enabled: `--config compile.yaml` turns it on.
        backend: Any of `torch.compile`'s.
        cuda_graphs: Replay the losses as CUDA graphs, on one GPU and without accumulated gradients.
    """

    def __init__(self, enabled: bool = False, backend: str = "inductor", cuda_graphs: bool = True) -> None:
        self.enabled, self.backend, self.cuda_graphs = enabled, backend, cuda_graphs
        self.undo: Any = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.enabled:
            return
        module, alone = self.module, trainer.world_size == trainer.accumulate_grad_batches == 1
        self.graphs = (
            self.cuda_graphs and alone and module.device.type == "cuda" and self.backend == "inductor"
        )
        self.undo, shapes.FIXED_EVERYWHERE = (
            (shapes.FIXED_EVERYWHERE, torch._dynamo.config.recompile_limit),
            True,
        )
        torch._dynamo.config.recompile_limit = 64  # each phase has a full and a short batch
        mode = "reduce-overhead" if self.graphs else None
        module.losses = torch.compile(module.losses, backend=self.backend, mode=mode, dynamic=False)  # type: ignore[method-assign]
        # The search writes into its cache, which CUDA graphs do not allow.
        self.trainer.scst.advance = torch.compile(advance, backend=self.backend, dynamic=False)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if not self.enabled:
            return
        if self.graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # One compiled step serves every count of captions and boxes. The loader pads them to a few.
        for axis, names in enumerate((CAPTION_FIELDS, BOX_FIELDS)):
            for name in names:
                torch._dynamo.maybe_mark_dynamic(getattr(batch, name), axis)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.undo:
            (shapes.FIXED_EVERYWHERE, torch._dynamo.config.recompile_limit), self.undo = self.undo, None
            del self.module.losses
            self.trainer.scst.advance = advance

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
