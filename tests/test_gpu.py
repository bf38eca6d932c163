"""What must hold on a GPU. The last test stands in for one with PyTorch's `meta` device."""

import warnings

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from tests.tiny import built_with_batch, fit_args, logged, run, tiny_module, weights

from densecap3d import ops
from densecap3d.models.search import search
from densecap3d.structures.batch import Groups
from densecap3d.training import bica, spacap3d

MODELS = pytest.mark.parametrize("model", ["bica", "bica-fast", "spacap3d"])


@pytest.mark.gpu
@MODELS
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_all_phases_train_without_non_finite_values(rooms, tmp_path, caplog, model, precision):
    args = [*fit_args(model, rooms, tmp_path, (8, 3, 2)), "--trainer.accelerator=cuda", "--trainer.devices=1"]
    folder = run([*args, f"--trainer.precision={precision}", "--schedule.detect.warmup_epochs=0"], tmp_path)
    assert not [message for message in caplog.messages if "not finite" in message]
    assert all(value.isfinite().all() for value in weights(folder).values())
    assert logged(folder, "detect/loss")[-1] < logged(folder, "detect/loss")[0]


@pytest.mark.gpu
@MODELS
def test_the_gpu_gives_the_losses_of_the_cpu_and_waits_for_the_host_once(rooms, tmp_path, model):
    module, batch = built_with_batch(tiny_module(model), rooms, tmp_path)
    expected = module.eval().losses(batch)
    batch = move_data_to_device(batch, torch.device("cuda"))
    torch.testing.assert_close(
        module.cuda().losses(batch), expected, check_device=False, rtol=1e-3, atol=1e-4
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            module.total(module.train().losses(batch)).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 1


@MODELS
def test_off_the_cpu_only_the_matching_reads_a_value(rooms, tmp_path, monkeypatch, model):
    """A meta tensor has no values, so any other read by the host would raise."""
    module, batch = built_with_batch(tiny_module(model), rooms, tmp_path)
    module, batch = module.to("meta"), move_data_to_device(batch, torch.device("meta"))

    def rows(*shape):
        return torch.zeros(shape, dtype=torch.int64, device="meta")

    monkeypatch.setattr(
        ops, "ball_query", lambda xyz, centers, radius, count: rows(*centers.shape[:2], count)
    )
    monkeypatch.setattr(
        ops, "group", lambda xyz, how: Groups(rows(2, how.centers), rows(2, how.centers, how.neighbors))
    )
    monkeypatch.setattr(ops, "farthest_point_sample", lambda xyz, count: rows(2, count))
    monkeypatch.setattr(bica, "match", lambda logits, *_: rows(len(logits), *batch.present.shape))
    monkeypatch.setattr(spacap3d, "counted_tokens", lambda positive: rows(2, 5))
    module.total(module.losses(batch)).backward()
    assert all(value.grad is not None for value in module.network.decoder.parameters())

    monkeypatch.setattr("densecap3d.models.search.CHECK_INTERVALS", {"meta": 100})
    prompt = module.network.prompt(module.network.detect(batch.points), rows(3), rows(3))
    assert search(module.network.decoder, prompt, 5, 2).shape == (3, 2, 16)
