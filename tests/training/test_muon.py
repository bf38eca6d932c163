import copy

import pytest
import torch
from tests.tiny import fit_args, refused, run, weights
from torch import nn

from densecap3d.training.muon import Muon, hidden_matrices, orthogonalise


def network():
    torch.manual_seed(0)
    widths = (3, 32), (32, 48), (48, 32), (32, 48), (48, 2)
    return nn.Sequential(*(nn.Linear(*pair) for pair in widths))


def muon(layers):
    groups = [
        {"params": list(layers.parameters()), "lr": 0.01, "weight_decay": 0.5, "decoupled_weight_decay": True}
    ]
    return Muon(groups, hidden_matrices(layers))


def step(layers, *optimizers, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for value in layers.parameters():
        value.grad = torch.randn(value.shape, generator=generator)
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("shape", [(24, 96), (96, 24)])
@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_singular_values_come_near_1_and_their_vectors_stay(shape, scale):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * scale
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() < values.max() < 1.25
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert not orthogonalise(matrices * 0).any()


def test_it_equals_pytorchs_muon_on_hidden_matrices_and_adamw_on_the_rest():
    start, ours, theirs = network(), network(), network()
    hidden = [layer.weight for layer in theirs[1:4]]
    rest = [value for value in theirs.parameters() if value not in set(hidden)]
    optimizer = muon(ours)
    references = (
        torch.optim.Muon(hidden, 0.01, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, weight_decay=0.5),
    )
    for seed in range(4):
        step(ours, optimizer, seed=seed)
        step(theirs, *references, seed=seed)
    for before, own, other in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        # PyTorch's orthogonalises in bfloat16.
        assert (own - other).norm() < (0.02 if other in set(hidden) else 1e-5) * (other - before).norm()


def test_a_failed_step_changes_neither_weights_nor_momentum():
    optimizer = muon(layers := network())
    step(layers, optimizer)
    before = copy.deepcopy((layers.state_dict(), optimizer.state_dict()["state"]))
    for value in layers.parameters():
        value.grad.fill_(torch.nan)
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    torch.testing.assert_close((layers.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_a_run_resumes_exactly_but_not_with_another_optimiser(rooms, tmp_path, capsys):
    args = fit_args("bica-fast", rooms, tmp_path)
    unbroken, folder = run(args, tmp_path), run([*args, "--trainer.max_steps=6"], tmp_path)
    resume = [*args, f"--ckpt_path={folder / 'checkpoints/last.ckpt'}"]
    assert "with schedule.optimizer muon, not adam" in refused([*resume, "--schedule.optimizer=adam"], capsys)
    torch.testing.assert_close(weights(run(resume, tmp_path)), weights(unbroken), rtol=0, atol=0)
    with_adam = weights(run([*args, "--schedule.optimizer=adam"], tmp_path))
    assert not any(
        torch.equal(value, with_adam[name]) for name, value in weights(unbroken).items() if "query.w" in name
    )
