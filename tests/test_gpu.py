"""What must hold on a GPU. Nothing here depends on luck: test_gpu_branches.py runs the same code on a CPU."""

import warnings

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from tests.steps import check_same_steps
from tests.tiny import built_with_batch, fit_args, logged, run, tiny_module, weights

from densecap3d.training.compilation import Compilation

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("model", ["bica", "bica-fast", "spacap3d"])]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_all_phases_train_without_non_finite_values(rooms, tmp_path, caplog, model, precision):
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bf16")
    args = [*fit_args(model, rooms, tmp_path, (2, 2, 1)), "--trainer.accelerator=cuda", "--data.workers=0"]
    folder = run([*args, f"--trainer.precision={precision}"], tmp_path)
    assert not [message for message in caplog.messages if "not finite" in message]
    assert all(value.isfinite().all() for value in weights(folder).values())
    assert logged(folder, "scst/reward")


def test_the_gpu_gives_the_losses_of_the_cpu_and_never_waits_for_the_host(rooms, tmp_path, model):
    module, batch = built_with_batch(tiny_module(model), rooms, tmp_path)
    expected = module.eval().losses(batch).terms
    batch = move_data_to_device(batch, torch.device("cuda"))
    torch.testing.assert_close(
        module.cuda().losses(batch).terms, expected, check_device=False, rtol=1e-3, atol=1e-4
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            module.train().losses(batch).total.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def test_replayed_steps_give_the_losses_and_gradients_of_eager_ones(rooms, tmp_path, model):
    replayed = Compilation(True, backend="eager")
    check_same_steps(model, rooms, tmp_path, replayed, epochs=2, accelerator="cuda", precision="32-true")
