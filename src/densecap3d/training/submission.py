"""The callback that turns `predict` into a submission to the ScanRefer benchmark."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from densecap3d.formats.predictions import write_submission
from densecap3d.structures.batch import Batch
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.training.callback import RunCallback


class Submission(RunCallback):
    """Writes each scan's kept boxes and their captions to `submission.zip` in the run's folder."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "predict" and not self.module.can_caption:
            raise InputError(
                "predict writes captions, but these weights are a detector's: use best-mle or best-scst"
            )
        if stage == "predict" and self.module.classes != CLASSES:
            raise InputError(
                "the benchmark has ScanRefer's classes, and this model others: use `densecap3d describe`"
            )

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scenes: list[tuple[str, Proposals]] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        scenes = zip(batch.scene_ids, outputs, batch.draws, strict=True)
        self.scenes += [(name, proposals) for name, proposals, draw in scenes if draw == 0]

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scenes, path = dict(self.gather(self.scenes)), self.folder / "submission.zip"
        if self.writes:
            write_submission(path, {name: scenes[name] for name in sorted(scenes)})
            rank_zero_info(f"The submission for {len(scenes)} scans is {path}")
