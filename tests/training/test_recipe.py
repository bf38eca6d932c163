"""What a schedule states is what each step does."""

import pytest
import torch
from lightning.pytorch import Callback
from tests.tiny import fit, logged, tiny_module

from densecap3d.data.transforms import Augmentation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule


class Steps(Callback):
    """Keeps each step's gradient norm and batch. With `still`, it takes the gradient away."""

    def __init__(self, still=False):
        self.still, self.norms, self.batches = still, [], {}

    def on_train_start(self, trainer, module):
        self.start = {name: value.detach().clone() for name, value in module.named_parameters()}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.setdefault(module.phase, []).append(batch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [value.grad for value in module.parameters() if value.grad is not None]
        self.norms.append(float(torch.nn.utils.get_total_norm(gradients)))
        if self.still:
            torch._foreach_zero_(gradients)


def test_gradients_are_clipped(rooms, tmp_path):
    free, clipped = Steps(), Steps()
    for clip, steps in ((None, free), (0.3, clipped)):
        fit(tiny_module("bica"), rooms, tmp_path, Schedule(Phase(1, 5), clip=clip), steps)
    assert min(free.norms) > 1
    assert clipped.norms == pytest.approx([0.3, 0.3], rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_weights_decay_but_for_the_gates(rooms, tmp_path, optimizer):
    module, steps = tiny_module("bica-fast"), Steps(still=True)
    fit(module, rooms, tmp_path, Schedule(mle=Phase(1, 5, 0.1), weight_decay=0.5, optimizer=optimizer), steps)
    for name, value in module.named_parameters():
        torch.testing.assert_close(value, steps.start[name] * (0.95**2 if value.ndim else 1), msg=name)


def test_each_phase_gets_its_own_augmentation(rooms, tmp_path):
    mirrored, shifted = Augmentation(mirror=True), Augmentation(shift=1)
    steps, schedule = (
        Steps(),
        Schedule(Phase(1, 10, augmentation=mirrored), Phase(1, 10, augmentation=shifted)),
    )
    fit(tiny_module("bica"), rooms, tmp_path, schedule, steps)
    (detect,), (mle,) = steps.batches.values()
    assert (detect.turn == -1).any()
    torch.testing.assert_close(detect.center, detect.rest_center @ detect.turn.mT)
    assert (mle.turn == torch.eye(3)).all()
    assert 0.5 < (mle.center - mle.rest_center).abs().max() <= 1


def test_an_l2_penalty_passes_through_adam(rooms, tmp_path):
    """As the only gradient, it moves each weight by the rate towards 0, whatever its size."""
    module, steps, name = tiny_module("bica"), Steps(still=True), "network.detector.decoder.norm.weight"
    fit(module, rooms, tmp_path, Schedule(Phase(1, 10, 0.1), weight_decay=0.5, decoupled=False), steps)
    torch.testing.assert_close(module.state_dict()[name], steps.start[name] - 0.1)


def test_the_rate_moves_with_every_step(rooms, tmp_path):
    schedule = Schedule(Phase(2, 5, 1e-2, final_lr=0))
    folder = fit(tiny_module("bica"), rooms, tmp_path, schedule, log_every_n_steps=1)
    assert logged(folder, "lr/detector") == pytest.approx([1e-2, 0.853553e-2, 0.5e-2, 0.146447e-2], rel=1e-5)
