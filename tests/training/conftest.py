import pytest
import torch
from tests.tiny import fit, tiny_module
from tests.training.watching import Watch

from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule


@pytest.fixture
def train(rooms, tmp_path):
    """Two epochs of two steps, unless a schedule is given. Returns the folder and a `Watch`."""

    def train(*added, schedule=None, module=None, **options):
        schedule, watch = schedule or Schedule(Phase(2, 5, 1e-2)), Watch()
        return fit(module or tiny_module("bica"), rooms, tmp_path, schedule, watch, *added, **options), watch

    yield train
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False
