import numpy as np
import pytest
from tests.geometry.rooms import flat, furnished_room, house

from densecap3d.geometry.parts import split
from densecap3d.geometry.storeys import storeys
from densecap3d.structures.scan import Scan


@pytest.mark.parametrize("seed", range(4))
def test_each_storey_starts_between_its_floor_and_the_ceiling_under_it(seed):
    rng = np.random.default_rng(seed)
    height, slab = rng.uniform(2.2, 3.5), rng.uniform(0.25, 0.4)
    xyz = house(3, height, slab)[0]
    floors = [np.quantile(xyz[rows, 2], 0.01) for rows in storeys(xyz).values()]
    np.testing.assert_allclose(floors, (height + slab) * np.arange(3), atol=0.02)


def test_a_hall_with_a_ceiling_and_a_flat_are_one_storey():
    for xyz in (house(1, 5.5, 0)[0], furnished_room(height=5.5).xyz, flat(2)[0]):
        assert len(storeys(xyz)) == 1


def test_parts_stand_on_their_own_floor_and_hold_their_own_storey():
    xyz, centers = house(2, 2.5, 0.3)
    parts = [part for part, _ in split(Scan("house", xyz))]
    np.testing.assert_allclose([part.origin[2] for part in parts], [0, 2.8], atol=0.02)
    assert np.array_equal(
        [part.holds(centers, 3) for part in parts], [centers[:, 2] < 2.5, centers[:, 2] > 2.5]
    )


def test_a_floor_belongs_whole_to_the_storey_above_it():
    xyz, _ = house(2, 2.5, 0.3)
    _, upper = storeys(xyz).values()
    assert upper.tolist() == list(range(len(xyz) // 2, len(xyz)))
