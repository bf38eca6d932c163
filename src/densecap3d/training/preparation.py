"""The callback that opens the data and gives the module its network, before anything else is set up."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from densecap3d.checkpoints.digests import weights_digest
from densecap3d.checkpoints.format import Checkpoint
from densecap3d.checkpoints.published import open_weights
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.structures.errors import InputError
from densecap3d.training import weights
from densecap3d.training.callback import RunCallback, run_seed
from densecap3d.training.module import CaptioningModule
from densecap3d.training.resuming import ANEW


def initial_weights(module: CaptioningModule) -> Checkpoint | None:
    """What a new run starts from: the module's own weights if it has any, or else its `init_from`."""
    if module.has_weights:
        return weights.in_memory(module)
    if module.init_from is None:
        return None
    weights.take_inputs(module, checkpoint := open_weights(Path(module.init_from)))
    return checkpoint


def open_training_data(
    module: CaptioningModule,
    data: ScanDataModule,
    captions: Collection[bool],
    classes: Sequence[str] | None = None,
) -> None:
    """Check and cache what some phases train on. `captions` says of each whether it reads any."""
    if not hasattr(module, "network"):
        module.build(None)  # the detector says what input it needs
    splits: Any = "train", "val"
    needs = {"undescribed": not all(captions), "described": any(captions)}
    data.open(module.predictor.inputs, splits, **needs, seed=run_seed(), classes=classes)


class Preparation(RunCallback):
    """Runs first, so that Lightning's callbacks, such as its weight averaging, see the whole network."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not isinstance(self.data, ScanDataModule):
            raise InputError(
                f"{stage} needs a ScanDataModule as its `datamodule`; give that a `source` of your own"
            )
        if stage == "fit":
            self._prepare_fit()
        else:
            self._prepare_evaluation(predicting=stage == "predict")

    def _prepare_fit(self) -> None:
        module, data, resumed = self.module, self.data, self.trainer.checkpoint
        captions = [phase.reads_captions for phase in self.trainer.schedule.active.values()]
        if resumed:
            weights.restore(module, resumed, whole=True)
            if any(captions) and module.vocabulary is None:
                raise InputError(f"{resumed.path} is from a run that has no caption parts to train: {ANEW}")
            open_training_data(module, data, [*captions, *[True] * bool(module.vocabulary)], module.classes)
            self.trainer.record.check_resumed(resumed)
        else:
            initial = initial_weights(module)
            self.trainer.record.start_digest = weights_digest(initial.weights()) if initial else None
            open_training_data(module, data, captions)
            torch.manual_seed(run_seed())
            module.generated = data.generated and (initial is None or initial.info.generated)
            words = data.vocabulary if any(captions) else None
            known = module.vocabulary.ids.keys() if module.vocabulary else set()
            if not (
                module.has_weights
                and module.classes == data.classes
                and module.objective_classes.keys() <= module.objectives.keys()
                and known >= set(words.ids if words else ())
            ):
                weights.start(module, words, data.classes, initial)
        weights.report_replaced(module)
        weights.prove_readable(module)
        if module.vocabulary:
            data.encode_with(module.network.decoder.tokenizer, module.network.decoder.length)

    def _prepare_evaluation(self, predicting: bool) -> None:
        module, checkpoint = self.module, self.trainer.checkpoint
        if checkpoint := checkpoint or (None if module.has_weights else initial_weights(module)):
            weights.restore(module, checkpoint, whole=False)
        if not module.has_weights:
            raise InputError(f"{self.trainer.state.fn.value} needs weights: give --ckpt_path")  # type: ignore[union-attr]
        described = module.can_caption and not predicting
        blind = described and self.trainer.evaluation.blind_control  # which reads the training captions
        splits: Any = ["predict"] if predicting else ["val", *["train"] * blind]
        needs = {"undescribed": not described, "described": described}
        self.data.open(module.predictor.inputs, splits, **needs, seed=run_seed(), classes=module.classes)
