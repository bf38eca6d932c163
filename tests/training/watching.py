"""Ways to see what a run did, and to set its scores."""

import csv

import torch
from lightning.pytorch import Callback

from densecap3d.training.evaluation import Evaluation


class Watch(Callback):
    """What a run did, as Lightning's hooks show it."""

    def __init__(self):
        self.batches, self.validations, self.inference, self.anomaly, self.modes = [], [], set(), set(), set()

    def on_train_start(self, trainer, module):
        self.trainer, self.start = (
            trainer,
            {name: value.clone() for name, value in module.state_dict().items()},
        )

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)
        self.modes.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))

    def on_before_backward(self, trainer, module, loss):
        self.anomaly.add(torch.is_anomaly_enabled())

    def on_validation_batch_start(self, trainer, module, batch, index, dataloader_idx=0):
        self.validations.append(trainer.sanity_checking)
        self.inference.add(torch.is_inference_mode_enabled())

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class Scripted(Evaluation):
    """Gives these scores in turn."""

    def __init__(self, *scores):
        super().__init__(meteor=False)
        self.scores = iter(scores)

    def _score(self, scenes):
        names = ["map@0.5", "cider@0.5"][: 1 + self.captions]
        return super()._score(scenes) | dict.fromkeys(names, next(self.scores))


def columns(folder):
    with (folder / "metrics.csv").open() as file:
        return " ".join(next(csv.reader(file)))
