from types import SimpleNamespace

import torch
from tests.tiny import tiny_module

from densecap3d import ops
from densecap3d.losses.votes import member_loss
from densecap3d.models.fitting import BoxFitter


def clouds(count=16):
    """Scenes of a small red block among grey points, the block's box, and a poor guess at that."""
    center, size = torch.rand(count, 1, 3) * 3, torch.rand(count, 1, 3) * 0.3 + 0.1
    own = (torch.arange(200) % 2 == 0).expand(count, -1)
    xyz = center + (torch.rand(count, 200, 3) - 0.5) * size.where(own[..., None], 1.5)
    guess = center + 0.06 * torch.randn_like(center), size * (0.3 * torch.randn_like(size)).exp()
    return torch.cat([xyz, own[..., None].float()], -1), own, (center, size), guess


def test_a_box_learns_to_fit_the_points_of_its_object():
    torch.manual_seed(0)
    fitter, features = BoxFitter(48, 4, 2, 1), torch.zeros(16, 1, 2)
    optimizer = torch.optim.Adam(fitter.parameters(), 5e-3)
    for _ in range(60):
        points, own, truth, guess = clouds()
        fit = fitter(points, *guess, features)
        batch, iou = (
            SimpleNamespace(point_box=own.long() - 1),
            ops.box_giou(fit.center, fit.size, *truth).mean(),
        )
        optimizer.zero_grad()
        (member_loss(fit.member, fit.rows, torch.zeros(16, 1).long(), batch) - iou).backward()
        optimizer.step()
    assert ops.box_iou(*guess, *truth).mean() < 0.4 < 0.7 < iou
    assert torch.equal(fit.member[:, 0] > 0, own.gather(1, fit.rows[:, 0]))


def test_the_detectors_boxes_are_the_fitted_ones():
    found = tiny_module("bica-fast").build(None).network(torch.rand(2, 200, 10) * 3, for_loss=True)
    assert len(found.layers.center) == 3  # two decoder layers, then the fit
    assert torch.equal(found.detections.center, found.fit.center)
    assert torch.equal(found.detections.size, found.fit.size)
