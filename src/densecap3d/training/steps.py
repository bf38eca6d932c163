"""The callback that clips gradients, keeps non-finite steps out of the model, and logs the losses."""

import logging
import math
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from densecap3d.structures.errors import InputError
from densecap3d.training.callback import RunCallback

log = logging.getLogger(__name__)
MOST_SKIPPED = 50  # steps in a row


class _Step(NamedTuple):
    scene_ids: list[str]
    names: list[str]
    values: Tensor


class StepMonitor(RunCallback):
    """Skips a step whose gradient is not finite, and undoes what it did to the batch-norm statistics.

    That is decided on the device. The host reads the losses only every `log_every_n_steps`, and then
    names the terms and scenes of any such step.
    """

    def __init__(self, clip: float | None) -> None:
        self.clip = clip
        self.pending: list[_Step] = []
        self.stepped: dict[str, Tensor] = {}  # empty after a batch whose gradient is only accumulated
        self.skipped = 0
        self.shown: dict[str, float] = {}  # in the progress bar
        self.rates: dict[str, float] = {}
        self.epoch: dict[str, list[float]] = defaultdict(list)  # each term's values in this epoch

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.epoch or self.pending:
            return
        # An epoch's first step, before which the schedule may have frozen parts or loaded other weights.
        self.parameters = [value for value in pl_module.parameters() if value.requires_grad]
        norms = [layer for layer in pl_module.modules() if hasattr(layer, "running_mean")]
        self.statistics = [value for norm in norms for value in norm.buffers() if value.is_floating_point()]
        self.sound = self._flat_statistics()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        fused = optimizer.defaults.get("fused")
        if fused and (scaler := trainer.scaler):
            # Lightning leaves this to a fused optimiser, which is too late to clip.
            scaler.unscale_(optimizer)
        gradients = [value.grad for value in self.parameters if value.grad is not None]
        norm = self.stepped["gradient_norm"] = nn.utils.get_total_norm(gradients, foreach=True)
        if self.clip is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm, foreach=True)
        failed = ~norm.isfinite()
        if fused:
            optimizer.found_inf = failed.float()  # makes its step do nothing
        elif failed:
            optimizer.zero_grad()
        stepping = (
            group for group in optimizer.param_groups if any(p.grad is not None for p in group["params"])
        )
        self.rates = {f"lr/{group.get('part', 'all')}": group["lr"] for group in stepping}
        if self.statistics:
            now = self._flat_statistics()
            self.sound = torch.where(failed | ~now.isfinite().all(), self.sound, now)
            torch._foreach_copy_(self.statistics, self.sound.split([len(value) for value in self.statistics]))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        values = outputs.get("terms", {"loss": outputs["loss"]}) | self.stepped
        self.stepped = {}
        self.pending.append(
            _Step(batch.scene_ids, list(values), torch.stack([*map(Tensor.float, values.values())]))
        )
        if len(self.pending) >= self.trainer.log_every_n_steps > 0:
            self._flush()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush()
        means = {f"{self.module.phase}/{name}": fmean(values) for name, values in self.epoch.items()}
        self.module.log_dict(means, logger=False, sync_dist=False)  # for callbacks that monitor them
        self.epoch.clear()

    def _flat_statistics(self) -> Tensor:
        return torch.cat(self.statistics) if self.statistics else torch.empty(0)

    def _flush(self) -> None:
        steps, self.pending = self.pending, []
        if not steps:
            return
        numbers, history = iter(torch.cat([step.values for step in steps]).tolist()), defaultdict(list)
        for step in steps:
            values = dict(zip(step.names, numbers, strict=False))
            self._check(values, step.scene_ids)
            for name, value in values.items():
                if math.isfinite(value):
                    history[name].append(value)
                    self.epoch[name].append(value)
        means = {name: fmean(values) for name, values in history.items()}
        self.log_now({f"{self.module.phase}/{name}": mean for name, mean in means.items()} | self.rates)
        self.shown = {name: means[name] for name in ("loss", "reward") if name in means}

    def _check(self, values: dict[str, float], scene_ids: list[str]) -> None:
        faulty = [name for name, value in values.items() if not math.isfinite(value)]
        if "gradient_norm" in values:
            self.skipped = self.skipped + 1 if "gradient_norm" in faulty else 0
        fault = f"{', '.join(faulty)} not finite on {', '.join(scene_ids)}"
        if self.skipped >= MOST_SKIPPED:
            raise InputError(
                f"training diverged, {MOST_SKIPPED} steps in a row, the last with {fault}: lower the rate"
            )
        # Overflow in the gradient alone is how the loss scale of float16 finds its level.
        if faulty and not (self.trainer.scaler and faulty == ["gradient_norm"]):
            log.warning("%s: %s", "Step skipped" if "gradient_norm" in faulty else "In one batch", fault)
