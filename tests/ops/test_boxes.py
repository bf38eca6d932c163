import pytest
import torch

from densecap3d import ops

ORIGIN, UNIT = torch.zeros(3), torch.ones(3)


@pytest.mark.parametrize(("shift", "iou", "giou"), [(0, 1, 1), (0.5, 1 / 3, 1 / 3), (1, 0, 0), (3, 0, -0.5)])
def test_overlap_of_shifted_cubes(shift, iou, giou):
    boxes = ORIGIN, UNIT, torch.tensor([shift, 0.0, 0.0]), UNIT
    assert (ops.box_iou(*boxes).item(), ops.box_giou(*boxes).item()) == pytest.approx((iou, giou))


def test_overlap_is_symmetric_and_bounded():
    center, size = torch.rand(2, 50, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    pairs = center[:, None], size[:, None] + 0.01, center, size + 0.01
    iou, giou = ops.box_iou(*pairs), ops.box_giou(*pairs)
    torch.testing.assert_close((iou, giou), (iou.T, giou.T))
    assert ((giou > -1) & (giou <= iou + 1e-12) & (iou >= 0) & (iou <= 1 + 1e-12)).all()


def test_flat_boxes_have_no_overlap_but_a_gradient():
    center, flat = torch.tensor([2.0, 0, 0], requires_grad=True), torch.tensor([1.0, 1, 0])
    assert ops.box_iou(ORIGIN, flat, ORIGIN, flat) == 0
    ops.box_giou(center, flat, ORIGIN, flat).backward()
    assert center.grad.isfinite().all()
    assert center.grad[0] < 0
