"""The callback that turns `predict` into a submission to the ScanRefer benchmark."""

import copy
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.formats.predictions import write_submission
from densecap3d.formats.results import write_results
from densecap3d.metrics import choose_cut
from densecap3d.metrics.comparable import BOXES
from densecap3d.structures.batch import Batch
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.training.callback import RunCallback, run_seed
from densecap3d.training.given import GivenBoxes

Scenes = list[tuple[str, Proposals]]


class Submission(RunCallback):
    """Writes each scan's boxes and their captions to `submission.zip` in the run's folder.

    Surplus boxes cost F1 there, so those under the objectness that is best on the validation scans stay out.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage in ("validate", "test") and self.trainer.evaluation.cut is not None:
            raise InputError("evaluation.cut is for predict: score its submission with `densecap3d score`")
        if stage == "predict" and not self.module.can_caption:
            raise InputError(
                "predict writes captions, but these weights are a detector's: use best-mle or best-scst"
            )
        if stage == "predict" and self.module.classes != CLASSES:
            raise InputError(
                "the benchmark has ScanRefer's classes, and this model others: use `densecap3d describe`"
            )

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scenes: Scenes = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self.scenes += _first_draws(batch, outputs)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scenes, path, cut = (
            dict(self.gather(self.scenes)),
            self.folder / "submission.zip",
            self.trainer.evaluation.cut,
        )
        cut = self._choose_cut(scenes) if cut is None else cut
        if self.writes:
            write_submission(path, scenes, cut)
            boxes = given.kind if (given := self.trainer.evaluation.given) else "detected"
            about = {"objectness": cut, "boxes": boxes, "checkpoint": self.module.origin}
            write_results(self.folder / "cut.json", about)
            rank_zero_info(f"The submission for {len(scenes)} scans, with {BOXES[boxes]}, is {path}")

    def _choose_cut(self, predicted: dict[str, Proposals]) -> float:
        validation = copy.copy(self.data)
        try:
            inputs = self.module.predictor.inputs
            validation.open(inputs, ["val"], undescribed=False, seed=run_seed(), classes=CLASSES)
            names, boxes = validation.scene_ids("val", described=True), self.trainer.evaluation.given
            given = boxes and GivenBoxes(boxes.source, validation, "val")
        except InputError as error:
            cause = " ".join(str(error).splitlines()[:4])
            rank_zero_warn(f"Every box stays, as no cut can be chosen on the validation scans: {cause}")
            return 0.0
        scenes = (
            predicted
            if predicted.keys() <= set(names)
            else dict(self.gather(self._predict(validation, given)))
        )
        cut = choose_cut(
            scenes, {name: validation.objects(name) for name in scenes}, validation.references("val")
        )
        rank_zero_info(
            f"Boxes under an objectness of {cut.objectness:.3f} stay out. On the {len(scenes)} validation "
            f"scans that chose it, cider_f1@0.5 goes from {cut.uncut_f1:.2f} to {cut.f1:.2f}"
        )
        return cut.objectness

    def _predict(self, data: ScanDataModule, given: GivenBoxes | None) -> Scenes:
        scenes: Scenes = []
        for index, batch in enumerate(data.val_dataloader()):
            batch = self.trainer.strategy.batch_to_device(batch)
            batch.given = given and [given[name] for name in batch.scene_ids]
            scenes += _first_draws(batch, self.trainer.strategy.predict_step(batch, index))
        return scenes


def _first_draws(batch: Batch, outputs: list[Proposals]) -> Scenes:
    scenes = zip(batch.scene_ids, outputs, batch.draws, strict=True)
    return [(name, proposals) for name, proposals, draw in scenes if draw == 0]
