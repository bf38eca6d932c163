"""The callback that logs a run to Weights & Biases. Unless it is on, wandb is never imported."""

import os
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info

from densecap3d.structures.batch import Batch
from densecap3d.structures.detections import Proposals
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError
from densecap3d.training.callback import RunCallback

STEP = "trainer/global_step"  # where Lightning's logger puts the step
THRESHOLD = 0.25  # the IoU at which objects get the captions shown
SCENE_POINTS = 15_000
TRUE, PREDICTED, UNCOLORED = (40, 200, 90), (255, 140, 0), (160, 160, 160)
FAILED, KILLED = 1, 255  # exit codes, as W&B reads them


def under_agent() -> bool:
    """Whether `wandb agent` started this process as a trial of its sweep."""
    return bool(os.environ.get("WANDB_SWEEP_ID"))


class Tracking(RunCallback):
    """Sends settings, losses and scores to Weights & Biases; and on request, captions and 3D scenes.

    Args:
        enabled: By default only under `wandb agent`; `--config wandb.yaml` turns it on.
        project: By default that of the resumed run, or else `WANDB_PROJECT`, or else densecap3d.
        entity: The user or team; by default that of the resumed run, or else your own default.
        name: The run's name in W&B.
        captions: The most rows in each validation's caption table, which uploads references.
        scenes: How many validation scans are uploaded with their boxes, at each validation.
    """

    def __init__(
        self,
        enabled: bool | None = None,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        captions: int = 0,
        scenes: int = 0,
    ) -> None:
        if min(captions, scenes) < 0:
            raise InputError("wandb.captions and wandb.scenes cannot be negative")
        self.enabled = under_agent() if enabled is None else enabled
        if self.enabled:
            try:
                from wandb import init  # noqa: F401  (a folder of W&B's logs would pass for the bare package)
            except ImportError:
                raise InputError("logging to W&B needs the wandb package: pip install wandb") from None
        self.project, self.entity, self.name = project, entity, name
        self.captions, self.scenes = captions, scenes
        self.address: dict[str, str] = {}  # the id, project and entity of the run to continue
        self.logger: WandbLogger | None = None  # while a W&B run is open, on the first process

    def state_dict(self) -> dict[str, Any]:
        return self.address

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit":
            self.address = {key: state_dict[key] for key in ("id", "project", "entity") if key in state_dict}
            if not self.enabled:
                rank_zero_info("This run was logged to W&B. To continue there, add --config wandb.yaml")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.shown: dict[str, Proposals] = {}
        if trainer.state.fn != "fit":
            self.address = {}
            self._open()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for scene_id, proposals in zip(batch.scene_ids, outputs[1], strict=True):
            if self.logger and len(self.shown) < self.scenes:
                self.shown.setdefault(scene_id, proposals)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        report = self.trainer.evaluation.report
        if not self.logger or not report or trainer.sanity_checking:
            return
        rows = [row for row in report.per_object if row["threshold"] == THRESHOLD]
        media = {
            f"scene_{number}": self._scene(scene_id, proposals, rows)
            for number, (scene_id, proposals) in enumerate(self.shown.items(), 1)
        }
        if rows and self.captions:
            media["captions"] = self._table(rows)
        prefix = "test" if trainer.testing else "val"
        if media:
            self.logger.log_metrics(
                {f"{prefix}/{key}": item for key, item in media.items()}, trainer.global_step
            )

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(0)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(FAILED if isinstance(exception, Exception) else KILLED)

    def _open(self) -> None:
        """Start the W&B run. Lightning would start it before it reads the checkpoint that has the id."""
        if not self.enabled:
            return
        folder = self.folder
        if not self.writes:
            return
        import wandb

        address: dict[str, Any] = {}
        if not under_agent():  # which names the run itself
            address = {"project": os.environ.get("WANDB_PROJECT", "densecap3d")} | self.address
            address |= _given(project=self.project, entity=self.entity, resume=self.address and "allow")
        command = self.trainer.state.fn.value  # type: ignore[union-attr]
        settings = flatten(self.trainer.record.settings() | {"command": command, "folder": str(folder)})
        try:
            # The terminal shows captions and references, so what it prints stays here too.
            quiet = wandb.Settings(console="off")
            run = wandb.init(
                **address, name=self.name, dir=folder, config=settings, job_type=command, settings=quiet
            )
        except wandb.Error as error:
            raise InputError(f"W&B could not start: {error} (WANDB_MODE=offline needs no account)") from None
        # Steps repeat after a kill, and W&B would drop those rows if they went by its own, rising step.
        run.define_metric("*", step_metric=STEP)
        self.address = _given(id=run.id, project=run.project, entity=run.entity)
        self.logger = WandbLogger(experiment=run)
        self.trainer.loggers.append(self.logger)

    def _close(self, exit_code: int) -> None:
        if logger := self.logger:
            self.logger = None
            self.trainer.loggers.remove(logger)
            logger.experiment.finish(exit_code)

    def _table(self, rows: list[dict[str, Any]]) -> Any:
        """The same evenly spread objects each time. A missed one has no caption."""
        import wandb

        references = self.data.references("val")
        columns = ["scene_id", "object_id", "iou", "cider", "caption"]
        table = wandb.Table(columns=[*columns, "reference"])
        for index in np.linspace(0, len(rows), min(self.captions, len(rows)), endpoint=False, dtype=int):
            row = rows[index]
            reference = " ".join(references[row["scene_id"], row["object_id"]][0])
            table.add_data(*(row[column] for column in columns), reference)
        return table

    def _scene(self, scene_id: str, proposals: Proposals, rows: list[dict[str, Any]]) -> Any:
        """The scan with its true boxes, and the kept proposals with their caption or else their class."""
        import wandb

        def box(center: Any, size: Any, color: tuple[int, int, int], label: str) -> Any:
            return wandb.box3d(center=center, size=size, orientation=(1, 0, 0, 0), color=color, label=label)

        scan, true = self.data.scan(scene_id), self.data.objects(scene_id)
        boxes = [
            box(true.center[k], true.size[k], TRUE, self.module.classes[true.label[k]])
            for k in range(len(true))
        ]
        captions = {row["proposal"]: row["caption"] for row in rows if row["scene_id"] == scene_id}
        for k in proposals.kept.nonzero()[:, 0].tolist():
            label = captions.get(k) or self.module.classes[int(proposals.class_prob[k].argmax())]
            boxes.append(box(proposals.center[k].tolist(), proposals.size[k].tolist(), PREDICTED, label))
        picks = np.random.default_rng(0).permutation(len(scan.xyz))[:SCENE_POINTS]
        rgb = np.tile(UNCOLORED, (len(picks), 1)) if scan.rgb is None else scan.rgb[picks]
        points = np.hstack([scan.xyz[picks].astype(float).round(3), rgb])
        return wandb.Object3D({"type": "lidar/beta", "points": points, "boxes": np.array(boxes)}, scene_id)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
