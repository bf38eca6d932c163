import numpy as np
from tests.geometry.rooms import FAR, flat, furnished_room

from densecap3d.geometry import parts
from densecap3d.geometry.frame import Frame
from densecap3d.geometry.parts import OVERLAP, settle, split
from densecap3d.structures.scan import Scan


def test_the_room_is_found_among_strays():
    xyz, true = furnished_room().xyz, Frame("y", 0.001, 0.4, FAR)
    strays = np.vstack([np.random.default_rng(0).uniform(-12, 12, (300, 3)), [[1e30, 0, 0], [np.nan] * 3]])
    scan = Scan("room", np.vstack([true.to_file(np.vstack([xyz, strays])), np.zeros((5000, 3))]))
    room, frame = settle(scan, Frame("y", 0.001, 0.4, FAR + 900))
    np.testing.assert_allclose(true.to_model(frame.origin), 0, atol=0.03)
    assert len(room.xyz) > 0.9 * len(xyz)
    assert (np.abs(room.xyz) > 2.6).any(1).sum() < 15
    assert len(list(split(room))) == 1


def test_a_dense_spot_is_thinned():
    xyz = furnished_room().xyz
    spot = np.random.default_rng(0).uniform((0, 0, 0), (0.2, 0.2, 0.001), (50_000, 3))
    assert len(settle(Scan("room", np.vstack([spot, xyz])), Frame())[0].xyz) < len(xyz) + 300


def test_a_large_scan_keeps_the_density_of_a_room(monkeypatch):
    monkeypatch.setattr(parts, "POOL", 20_000)
    xyz = flat(4)[0]
    assert 2 * 20_000 < len(settle(Scan("flat", xyz), Frame())[0].xyz) < len(xyz) / 2


def test_parts_are_room_sized_and_overlap_and_their_cores_tile_the_floor():
    xyz = flat(4)[0]
    xyz[xyz[:, 0] > 7.65, 2] += 0.4  # a step in the floor
    found = list(split(Scan("flat", xyz, rgb=xyz)))
    assert 16 <= len(found) <= 32
    assert (sum(part.holds(xyz, 0) for part, _ in found) == 1).all()
    for part, own in found:
        np.testing.assert_allclose(own.xyz + part.origin, own.rgb, atol=1e-9)
        assert np.array_equal(own.rgb, xyz[part.holds(xyz, OVERLAP)])
        assert np.ptp(own.xyz, axis=0).max() < 9
        assert abs(np.quantile(own.xyz[:, 2], 0.01)) < 0.02
