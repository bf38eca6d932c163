"""Batch-norm statistics that are measured again before a validation."""

import pytest
import torch
from tests.tiny import fit, tiny_module, weights
from torch import nn

from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
from densecap3d.training.statistics import measure_statistics


def test_statistics_become_the_plain_mean_over_the_batches():
    measured, frozen = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    network = nn.Sequential(nn.Dropout(0.5), measured, frozen).eval()
    measured.running_mean += 100
    batches = torch.randn(3, 50, 2, generator=torch.Generator().manual_seed(0)) * 2 + 1

    measure_statistics([measured], network, batches)

    torch.testing.assert_close(measured.running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(measured.running_var, batches.var(1).mean(0))
    assert not frozen.running_mean.any()
    assert (measured.training, measured.momentum) == (False, pytest.approx(0.1))


def test_a_run_measures_only_the_layers_that_train_and_learns_the_same(rooms, tmp_path):
    def trained(norm_batches):
        phase = Phase(2, 4, 1e-2, frozen=["detector.backbone"])
        schedule = Schedule(detect=phase, validate_every=1, norm_batches=norm_batches)
        return weights(fit(tiny_module("bica"), rooms, tmp_path, schedule, limit_train_batches=1))

    running, measured = trained(0), trained(2)
    changed = {name for name in running if not torch.equal(running[name], measured[name])}
    assert "network.detector.voting.mlp.norms.0.running_mean" in changed
    assert all(".norms." in name and "backbone" not in name for name in changed)
    assert not any(name.endswith(("weight", "bias")) for name in changed)
