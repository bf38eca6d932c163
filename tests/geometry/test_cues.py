from dataclasses import replace

import numpy as np
import pytest
from tests.geometry.rooms import furnished_room

from densecap3d.geometry.cues import Patches
from densecap3d.geometry.frame import Frame


@pytest.fixture(scope="module")
def patches():
    return Patches.of(furnished_room())


def test_the_heights_are_the_rooms_and_its_seats(patches):
    top, table = patches.stand(Frame())[1]
    assert top == pytest.approx(2.4, abs=0.06)
    assert 0.44 < table < 0.76


def test_a_room_without_a_flat_floor_is_less_likely_to_stand(patches):
    rough = np.where(patches.xyz[:, 2:] < 0.02, (0.6, 0, 0.8), patches.normals)
    assert replace(patches, normals=rough).stand(Frame())[0] < patches.stand(Frame())[0] - 5


def test_floating_furniture_is_less_likely_to_stand(patches):
    inside = (np.abs(patches.xyz[:, :2]) < (2.4, 1.9)).all(1) & (patches.xyz[:, 2] > 0.02)
    lifted = patches.xyz + inside[:, None] * (0, 0, 1)
    assert replace(patches, xyz=lifted).stand(Frame())[0] < patches.stand(Frame())[0] - 0.5
