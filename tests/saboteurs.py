"""Callbacks that do to a run what a cluster may do."""

import multiprocessing
import os
import subprocess
import sys

import torch
from lightning.pytorch import Callback


class Kill(Callback):
    def __init__(self, step: int, signal: int, rank: int = 0):
        self.place, self.signal = (step, rank), signal

    def on_after_backward(self, trainer, module):
        if (trainer.global_step, trainer.global_rank) == self.place:
            # From outside and to the loader's workers too, as a scheduler does it.
            pids = [*(child.pid for child in multiprocessing.active_children()), os.getpid()]
            subprocess.run(["sh", "-c", f"kill -{self.signal} {' '.join(map(str, pids))}"], check=True)


class KillWorker(Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 1:
            trainer.datamodule.train_dataloader().workers._iterator._workers[0].kill()


class EmptySecondRank(Callback):
    """Every other step, the second process gets no box and no caption."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_rank == 1 and index % 2:
            batch.box_mask[:], batch.point_box[:] = False, -1
            for name in ("caption_words", "caption_scene", "caption_box", "caption_mask", "caption_keys"):
                setattr(batch, name, getattr(batch, name)[:0])

    def on_train_end(self, trainer, module):
        first, second = module.all_gather(torch.nn.utils.parameters_to_vector(module.parameters()))
        if torch.equal(first, second):
            print("ranks agree", file=sys.stderr)


class Signal(Callback):
    """Signals its own process in the `count`th call of a hook."""

    def __init__(self, hook: str, signal: int, count: int = 1):
        self.calls = 0

        def send(*_, **__):
            self.calls += 1
            if self.calls == count:
                os.kill(os.getpid(), signal)

        setattr(self, hook, send)
