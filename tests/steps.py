"""Comparing a run's steps with those of an eager run."""

import torch
from lightning.pytorch import Callback
from tests.tiny import fit, tiny_module

from densecap3d.training.compilation import Compilation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule


class Steps(Callback):
    """Each step's terms, and its gradient as one vector."""

    def __init__(self):
        self.terms, self.gradients = [], []

    def on_after_backward(self, trainer, module):
        reached = [value.grad.flatten() for value in module.parameters() if value.grad is not None]
        self.gradients.append(torch.cat(reached).cpu())

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.terms.append({name: term.cpu() for name, term in outputs["terms"].items()})


def check_same_steps(model, rooms, folder, compilation, epochs, **options):
    """All three phases, at a rate of 0 so that rounding does not add up. Dropout must draw alike."""
    found, expected = Steps(), Steps()
    for steps, compile in ((found, compilation), (expected, Compilation(False))):
        schedule = Schedule(*[Phase(epochs, batch_size=3, lr=0.0)] * 3)
        fit(
            tiny_module(model),
            rooms,
            folder,
            schedule,
            steps,
            compile=compile,
            limit_val_batches=0,
            **options,
        )
    assert len(found.terms) >= 3 * epochs
    torch.testing.assert_close(found.terms, expected.terms, rtol=1e-5, atol=1e-6)
    for gradient, eager in zip(found.gradients, expected.gradients, strict=True):
        assert (gradient - eager).norm() <= 1e-4 * eager.norm()
