import math
from types import SimpleNamespace

import pytest
import torch

from densecap3d.losses.votes import token_loss


def test_every_seed_guesses_a_class_but_only_those_on_objects_a_size():
    batch = SimpleNamespace(
        point_box=torch.tensor([[-1, 0, 1, 1]]),
        label=torch.tensor([[3, 7]]),
        size=torch.tensor([[[0.99, 0.99, 0.99], [1.99, 0.99, 0.0]]]),
    )
    rows, logits = torch.tensor([[2, 0, 1]]), 100 * torch.eye(19)[None, [7, 18, 3]]
    log_size = torch.tensor([[[2, 1, 0.01], [50, 50, 50], [1, 1, 1]]]).log()
    assert token_loss(logits, log_size, rows, batch) == pytest.approx(0, abs=1e-6)
    assert token_loss(logits, log_size + 0.5, rows, batch) == pytest.approx(1.5)
    assert token_loss(logits * 0, log_size, rows, batch) == pytest.approx(math.log(19))
